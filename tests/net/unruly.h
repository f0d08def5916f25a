#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "net/interface/rma.h"

namespace epccl::net {

// A layer over any transport that does all that net/interface/rma.h allows, as EFA does and the others seldom
// do: it refuses puts, holds back what is sent and what has come, and lets them go in any order.
class Unruly final : public Rma, private Rma::Handler {
 public:
  Unruly(Rma& inner, uint64_t seed) : inner_(inner), random_(seed) {}

  std::span<const int> peers() const override { return inner_.peers(); }

  bool put(int peer, const Put& put) override {
    if (!outbound_.empty() && random_() % 3 == 0) return false;
    outbound_.push_back({peer, [=, this](Rma::Handler&) { return inner_.put(peer, put); }});
    return true;
  }
  void sendControl(int peer, std::string_view message) override {
    outbound_.push_back({peer, [this, peer, text = std::string(message)](Rma::Handler&) {
                           inner_.sendControl(peer, text);
                           return true;
                         }});
  }

  bool progress(Rma::Handler& handler) override {
    const bool holds = !outbound_.empty() || !inbound_.empty() || !closings_.empty();
    releaseSome(outbound_, handler);
    const bool moved = inner_.progress(*this);
    releaseSome(inbound_, handler);
    std::erase_if(closings_,
                  [&](const Held& held) { return !holdsFor(inbound_, held.peer) && held.go(handler); });
    return holds || moved;
  }

  bool drained() const override { return outbound_.empty() && closings_.empty() && inner_.drained(); }
  bool drainedFor(int peer) const override { return !holdsFor(outbound_, peer) && inner_.drainedFor(peer); }
  int prepareToSleep() override { return inner_.prepareToSleep(); }

  void close(int peer, std::string_view closeMessage) override {
    for (auto* list : {&outbound_, &inbound_, &closings_})
      std::erase_if(*list, [&](const Held& held) { return held.peer == peer; });
    inner_.close(peer, closeMessage);
  }
  bool closing() const override { return inner_.closing(); }

 private:
  struct Held {
    int peer;
    std::function<bool(Rma::Handler&)> go;  // false: not yet
  };

  static bool holdsFor(const std::vector<Held>& list, int peer) {
    return std::ranges::count(list, peer, &Held::peer) != 0;
  }

  void releaseSome(std::vector<Held>& list, Rma::Handler& handler) {
    std::ranges::shuffle(list, random_);
    std::erase_if(list, [&](const Held& held) { return random_() % 8 == 0 && held.go(handler); });
  }

  template <class Deliver>
  static Held delivery(int peer, Deliver deliver) {
    return {peer, [=](Rma::Handler& handler) {
              deliver(handler);
              return true;
            }};
  }
  void onPut(int peer, uint32_t tag) override {
    inbound_.push_back(delivery(peer, [=](Rma::Handler& handler) { handler.onPut(peer, tag); }));
  }
  void onControl(int peer, std::string_view message) override {
    inbound_.push_back(delivery(
        peer, [peer, text = std::string(message)](Rma::Handler& handler) { handler.onControl(peer, text); }));
  }
  void onClosed(int peer, const std::optional<std::string>& closeMessage,
                const std::string& reason) override {
    closings_.push_back(
        delivery(peer, [=](Rma::Handler& handler) { handler.onClosed(peer, closeMessage, reason); }));
  }

  Rma& inner_;
  std::mt19937_64 random_;
  std::vector<Held> outbound_;
  std::vector<Held> inbound_;
  std::vector<Held> closings_;
};

}  // namespace epccl::net
