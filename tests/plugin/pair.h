#pragma once

#include "net/helpers.h"
#include "plugin/devices.h"
#include "plugin/interface/handshake.h"

namespace epccl::plugin {

struct Registered {
  Registered(Device& device, std::vector<char> contents)
      : data(std::move(contents)), region(device.registerMemory({data.data(), data.size()})) {}
  [[nodiscard]] Buffer buffer(int tag = 0) { return {data.data(), data.size(), region.get(), tag}; }

  std::vector<char> data;
  std::shared_ptr<const Region> region;
};

// Both ends of a connection from the first device to the last.
struct Pair {
  explicit Pair(const Options& options = {}) {
    Acceptor acceptor(to(), options);
    connect(acceptor);
  }
  explicit Pair(Acceptor& acceptor) { connect(acceptor); }

  Device& from() { return *devices.front(); }
  Device& to() { return *devices.back(); }

  void connect(Acceptor& acceptor) {
    Connector connector(from(), acceptor.listenHandle());
    until([&] {
      if (!sender) sender = connector.poll();
      if (!receiver) receiver = acceptor.poll();
      return sender && receiver;
    });
  }

  Request* receive(const Buffer& buffer) const { return receiver->receive({&buffer, 1}); }
  Request* send(const Buffer& buffer) const {
    Request* request = nullptr;
    until([&] { return (request = sender->send(buffer)) != nullptr; });
    return request;
  }

  // Drives one message through, and returns the length that the receiver saw.
  size_t transfer(const Buffer& source, const Buffer& target) const {
    Request* receiving = receive(target);
    Request* sending = send(source);
    until([&] {
      if (sending != nullptr && sending->test()) sending = nullptr;
      return receiving->test();
    });
    if (sending != nullptr) until([&] { return sending->test(); });
    return receiving->sizes[0];
  }

  void expectDelivery(size_t bytes) {
    Registered source(from(), pattern(bytes, bytes));
    Registered target(to(), std::vector<char>(bytes));
    EXPECT_EQ(transfer(source.buffer(), target.buffer()), bytes);
    EXPECT_TRUE(source.data == target.data) << bytes << " bytes";
  }

  Devices devices = openDevices();
  std::unique_ptr<Sender> sender;
  std::unique_ptr<Receiver> receiver;
};

}  // namespace epccl::plugin
