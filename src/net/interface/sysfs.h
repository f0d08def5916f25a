#pragma once

#include <string>
#include <string_view>

namespace epccl::net {

// Where a sysfs `device` link leads, if that is a PCI function; otherwise empty.
std::string pciPathOf(const std::string& deviceLink);

// The bus id that ends a PCI path, such as "0000:3b:00.0".
std::string_view busIdOf(std::string_view pciPath);

// Empty if the file cannot be read.
std::string firstLineOf(const std::string& path);

}  // namespace epccl::net
