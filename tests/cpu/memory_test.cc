#include "cpu/memory.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>

#include "base/error.h"

namespace {
thread_local bool timerIsRunning = false;
}

// As on Linux 6.1, where a signal that can be delivered undoes the call. A real timer would leave it to
// chance, and a failure would be a hang.
extern "C" int fallocate(int file, int mode, off_t offset, off_t bytes) {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  if (timerIsRunning && (sigismember(&blocked, SIGALRM) == 0 || sigismember(&blocked, SIGPROF) == 0)) {
    errno = ECANCELED;
    return -1;
  }
  return static_cast<int>(syscall(SYS_fallocate, file, mode, offset, bytes));
}

namespace epccl::cpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(HostMemory, SharedPagesAreReservedBeforeTheyAreTouched) {
  constexpr size_t kBytes = (17 << 20) + 1;
  const auto memory = HostAllocator().allocateShareable(kBytes);
  struct stat status {};
  ASSERT_EQ(fstat(std::get<Descriptor>(memory.handle.key).get(), &status), 0);
  EXPECT_GE(static_cast<size_t>(status.st_blocks) * 512, kBytes);
}

TEST(HostMemory, AViewOutlivesTheOwner) {
  auto memory = HostAllocator().allocateShareable(5000);
  const auto view = HostAllocator().map(memory.handle);
  memory.block->data()[4999] = std::byte{42};
  memory = {};
  EXPECT_EQ(view->data()[4999], std::byte{42});
}

TEST(HostMemory, RefusesAViewBeyondTheEnd) {
  auto memory = HostAllocator().allocateShareable(4096);
  memory.handle.bytes = 8192;
  EXPECT_THAT([&] { HostAllocator().map(memory.handle); }, ThrowsMessage<Error>(HasSubstr("4096 bytes")));
}

TEST(HostMemory, RefusesMoreThanTheMachineHas) {
  EXPECT_THAT([] { HostAllocator().allocateShareable(size_t{1} << 60); },
              ThrowsMessage<Error>(HasSubstr("cannot reserve")));
  EXPECT_THAT([] { HostAllocator().allocate(size_t{1} << 60); },
              ThrowsMessage<Error>(HasSubstr("cannot map")));
}

TEST(HostMemory, AFileSizeLimitIsAnErrorAndNoSignal) {
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &original), 0);
  const rlimit lowered{64 << 20, original.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &lowered), 0);
  EXPECT_THAT([] { HostAllocator().allocateShareable(65 << 20); },
              ThrowsMessage<Error>(HasSubstr("ulimit -f")));
  EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &original), 0);
}

TEST(HostMemory, NoTimerSignalCanInterruptTheReserving) {
  timerIsRunning = true;
  EXPECT_NO_THROW(HostAllocator().allocateShareable(17 << 20));
  timerIsRunning = false;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  EXPECT_EQ(sigismember(&blocked, SIGALRM), 0);
}

}  // namespace
}  // namespace epccl::cpu
