# A project that uses an installed epccl.
cmake_minimum_required(VERSION 3.24)
project(consumer C CXX)

find_package(epccl 0.1 REQUIRED)
find_package(Threads REQUIRED)
add_executable(step step.c)
target_link_libraries(step PRIVATE epccl::epccl Threads::Threads)
