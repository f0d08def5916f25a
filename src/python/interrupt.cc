#include "python/interrupt.h"

#include <nanobind/nanobind.h>
#include <semaphore.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>

namespace epccl::python {
namespace {

namespace nb = nanobind;

// A program that catches the interrupt, to save its state, keeps its communicator if the peers are not this
// late.
constexpr std::chrono::seconds kGrace{1};

// One for each process. It is never freed, since its thread outlives Python.
class Watcher {
 public:
  static Watcher& instance() {
    if (current == nullptr || current->process_ != getpid()) current = new Watcher;
    return *current;
  }

  // False if SIGINT is ignored or ends the process anyway.
  bool begin(epcclComm_t comm) {
    sigaction(SIGINT, nullptr, &pythons_);
    if (pythons_.sa_handler == SIG_DFL || pythons_.sa_handler == SIG_IGN ||
        (pythons_.sa_flags & SA_SIGINFO) != 0) {
      return false;
    }
    note(comm);
    struct sigaction ours = pythons_;
    ours.sa_handler = [](int signal) {
      current->pythons_.sa_handler(signal);
      sem_post(&current->signalled_);
    };
    sigaction(SIGINT, &ours, nullptr);
    return true;
  }

  void end() {
    sigaction(SIGINT, &pythons_, nullptr);
    note(nullptr);
  }

 private:
  Watcher() {
    sem_init(&signalled_, 0, 0);
    std::thread(&Watcher::run, this).detach();
  }

  void note(epcclComm_t waiting) {
    const std::lock_guard lock(mutex_);
    waiting_ = waiting;
    ++changes_;
  }

  [[noreturn]] void run() {
    for (;;) {
      if (sem_wait(&signalled_) != 0) continue;
      std::unique_lock lock(mutex_);
      const uint64_t before = changes_;
      lock.unlock();
      std::this_thread::sleep_for(kGrace);
      lock.lock();
      if (waiting_ != nullptr && changes_ == before) epcclCommAbort(waiting_);
    }
  }

  static inline Watcher* current = nullptr;

  pid_t process_ = getpid();
  struct sigaction pythons_ {};
  sem_t signalled_{};
  std::mutex mutex_;
  epcclComm_t waiting_ = nullptr;
  uint64_t changes_ = 0;
};

// A program with a handler of its own may mean to go on.
bool interruptRaises() {
  static const nb::handle kSignal = nb::module_::import_("_signal").release();  // `signal` wraps it, slowly
  return kSignal.attr("getsignal")(SIGINT).is(kSignal.attr("default_int_handler"));
}

}  // namespace

Interruptible::Interruptible(epcclComm_t comm) {
  watching_ = gettid() == getpid() && interruptRaises() && Watcher::instance().begin(comm);
}

Interruptible::~Interruptible() {
  if (watching_) Watcher::instance().end();
}

}  // namespace epccl::python
