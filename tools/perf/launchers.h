// Jobs that torchrun or srun started, whose processes know their numbers and one host's name but share no
// library.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "perf/processes.h"

namespace epccl::perf {

struct Job {
  int index;
  int count;
  std::string host;  // of process 0
  int port;
  std::string name;  // tells it from other jobs
};

// From the environment. Empty unless that launcher started several processes.
std::optional<Job> torchrunJob();
std::optional<Job> slurmJob();

// "gpu[08-11,20],login1" gives "gpu08".
std::string firstHostIn(std::string_view slurmList);

// Calls `body` once all processes have connected to process 0.
int runJob(const Job& job, double timeoutSeconds, const std::function<int(const Processes&)>& body);

}  // namespace epccl::perf
