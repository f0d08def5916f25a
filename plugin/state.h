#pragma once

#include "plugin/abi.h"
#include "plugin/interface/handshake.h"

// What the plugin keeps between calls. Any thread may call these.
namespace epccl::plugin {

// The first open() finds the devices; they last until the last close(), or until the plugin is unloaded.
void open(abi::Logger logger);
void close();

int deviceCount();
Device& device(int index);

// Fills NCCL's handle with the way to a listener.
void writeHandle(void* handle, const ListenHandle& listenHandle);

// Begins or resumes the connection that `handle` leads to; null until it is made.
std::unique_ptr<Sender> connect(int deviceIndex, void* handle, const Options& options);

}  // namespace epccl::plugin
