#include "net/devices.h"

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/tcp/device.h"
#include "net/verbs/device.h"

namespace epccl::net {
namespace {

std::string reasonsOf(const verbs::Survey& survey) {
  std::string why;
  for (const std::string& reason : survey.skipped) why += (why.empty() ? "" : "; ") + reason;
  return why;
}

}  // namespace

std::string unusedRdmaWarning() {
  if (settings::choice("EPCCL_TRANSPORT") != "auto" || settings::flag("EPCCL_IB_DISABLE")) return {};
  const verbs::Survey survey = verbs::surveyPorts();
  if (!survey.sawHardware || !survey.usable.empty()) return {};
  return fmt::format(
      "using TCP, which is far slower, although this machine has RDMA hardware: {}. If TCP is meant, set "
      "EPCCL_TRANSPORT=tcp",
      reasonsOf(survey));
}

Devices openDevices() {
  const std::string wanted = settings::choice("EPCCL_TRANSPORT");
  if (wanted == "tcp") return tcp::openDevices();

  std::string why = settings::describe("EPCCL_IB_DISABLE");
  if (!settings::flag("EPCCL_IB_DISABLE")) {
    const verbs::Survey survey = verbs::surveyPorts();
    if (!survey.usable.empty()) return verbs::openDevices(survey.usable);
    why = reasonsOf(survey);
  }
  if (wanted == "verbs") fail(ncclSystemError, "EPCCL_TRANSPORT=verbs, but no RDMA port is usable: {}", why);
  if (const std::string warning = unusedRdmaWarning(); !warning.empty()) logWarnOnce(warning);
  logInfo("using TCP, because no RDMA port is usable: {}", why);
  return tcp::openDevices();
}

}  // namespace epccl::net
