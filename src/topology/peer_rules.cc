#include "topology/peer_rules.h"

#include <map>

#include "base/settings.h"

namespace epccl::topology {

PeerRules::PeerRules(std::optional<Machine> machine, NvlinkTest joined)
    : machine_(std::move(machine)), joined_(joined) {
  using enum Reach;
  const std::map<std::string, Reach> levels{{"loc", kNothing},   {"nvl", kNvlink},   {"pix", kPciSwitch},
                                            {"pxb", kPciSwitch}, {"phb", kNumaNode}, {"0", kNothing},
                                            {"1", kPciSwitch},   {"2", kPciSwitch},  {"3", kNumaNode}};
  const bool disabled = settings::flag("EPCCL_P2P_DISABLE");
  setting_ = settings::describe(disabled ? "EPCCL_P2P_DISABLE" : "EPCCL_P2P_LEVEL");
  const auto level = levels.find(settings::choice("EPCCL_P2P_LEVEL"));
  if (!disabled) reach_ = level != levels.end() ? level->second : kMachine;
}

bool PeerRules::allow(const std::string& gpu, const std::string& other) {
  if (forbidAll()) return false;
  if (reach_ == Reach::kMachine || gpu == other || joined_(gpu, other).value_or(true)) return true;
  if (reach_ == Reach::kNvlink) return false;
  if (!machine_) machine_ = Machine::discover();
  return machine_->pair({&gpu, 1}, {&other, 1}).front().distance <=
         (reach_ == Reach::kPciSwitch ? Distance::kPciSwitch : Distance::kNumaNode);
}

}  // namespace epccl::topology
