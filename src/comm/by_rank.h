#pragma once

#include <memory>

#include "base/roster.h"
#include "net/interface/rma.h"

namespace epccl::comm {

// Connections that were made between the places of a roster, under the numbers of its ranks.
class ByRank final : public net::Rma {
 public:
  ByRank(std::shared_ptr<net::Rma> byPlace, Roster roster)
      : byPlace_(std::move(byPlace)), roster_(std::move(roster)) {
    for (const int place : byPlace_->peers()) peers_.push_back(roster_.members[place]);
  }

  [[nodiscard]] std::span<const int> peers() const override { return peers_; }
  bool put(int peer, const net::Put& put) override { return byPlace_->put(roster_.placeOf(peer), put); }
  void sendControl(int peer, std::string_view message) override {
    byPlace_->sendControl(roster_.placeOf(peer), message);
  }
  void expectPut(int peer) override { byPlace_->expectPut(roster_.placeOf(peer)); }
  bool progress(Handler& handler) override {
    Renumbering renumbering(roster_, handler);
    return byPlace_->progress(renumbering);
  }
  [[nodiscard]] bool drained() const override { return byPlace_->drained(); }
  [[nodiscard]] bool drainedFor(int peer) const override {
    return byPlace_->drainedFor(roster_.placeOf(peer));
  }
  [[nodiscard]] uint64_t mark() override { return byPlace_->mark(); }
  [[nodiscard]] bool drainedUpTo(uint64_t mark) const override { return byPlace_->drainedUpTo(mark); }
  int prepareToSleep() override { return byPlace_->prepareToSleep(); }
  void close(int peer, std::string_view closeMessage) override {
    byPlace_->close(roster_.placeOf(peer), closeMessage);
  }
  [[nodiscard]] bool closing() const override { return byPlace_->closing(); }

 private:
  class Renumbering final : public Handler {
   public:
    Renumbering(const Roster& roster, Handler& handler) : members_(roster.members), handler_(handler) {}

    void onPut(int place, uint32_t tag) override { handler_.onPut(members_[place], tag); }
    void onControl(int place, std::string_view message) override {
      handler_.onControl(members_[place], message);
    }
    void onClosed(int place, const std::optional<std::string>& closeMessage,
                  const std::string& reason) override {
      handler_.onClosed(members_[place], closeMessage, reason);
    }

   private:
    std::span<const int> members_;
    Handler& handler_;
  };

  std::shared_ptr<net::Rma> byPlace_;
  Roster roster_;
  std::vector<int> peers_;
};

}  // namespace epccl::comm
