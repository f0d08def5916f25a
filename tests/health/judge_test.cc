// Who is evicted, and when, in situations that are hard to bring about. The clock is the test's.
#include "health/judge.h"

#include <gtest/gtest.h>

#include <map>

namespace epccl::health {
namespace {

using Ranks = std::vector<int>;
constexpr double kTimeout = 10;

// Ranks that have all been waiting since time 0, or are idle, or do not answer.
struct Scene {
  int ranks;
  std::map<int, Ranks> waits;
  Ranks silent;
  Ranks lost;        // the connections of the judging rank that have ended
  double pause = 0;  // of the whole job, from time 1
  double silentFrom = 0;
  int tenthsBetweenMarks = 1;  // of the judging rank's engine

  struct Outcome {
    Ranks evicted;
    double time = 0;
  };

  [[nodiscard]] Outcome judgedBy(int rank) const {
    const auto at = [](double time) { return Judge::Time(Judge::Seconds(time)); };
    Judge judge(rank, ranks, at(0));
    for (const int peer : lost) judge.noteLost(peer);
    for (int tenths = 1; tenths < 30 * kTimeout; ++tenths) {
      const double time = tenths / 10.0 + (tenths >= 10 ? pause : 0);
      if (tenths == 10 && pause > 0) judge.excuse(at(time));
      const auto overdueOf = [&](int waiter) {
        return time > kTimeout ? setOf(waits.at(waiter)) : RankSet();
      };
      for (int peer = 0; peer < ranks; ++peer) {
        if (peer == rank) continue;
        judge.asked(peer, at(time));
        if (setOf(silent)[peer] && time >= silentFrom) continue;
        judge.heard(peer,
                    waits.contains(peer) ? Standing{setOf(waits.at(peer)), overdueOf(peer)}
                                         : Standing{.idleSeconds = static_cast<float>(time)},
                    at(time));
      }
      const Judge::Look look{.awaited = setOf(waits.at(rank)), .overdue = overdueOf(rank), .isActive = true};
      judge.observe(tenths % tenthsBetweenMarks == 0 ? look : Judge::Look{}, at(time),
                    Judge::Seconds(kTimeout));
      const Judge::Ruling ruling = judge.rule(firstRanks(ranks));
      if ((ruling.hung | ruling.dead).any()) return {ranksIn(ruling.hung | ruling.dead), time - pause};
    }
    return {};
  }
};

void expectEviction(const Scene::Outcome& outcome, const Ranks& evicted, double timeOuts) {
  EXPECT_EQ(outcome.evicted, evicted);
  EXPECT_NEAR(outcome.time, timeOuts * kTimeout, 0.5);
}

TEST(Judge, OnlyTheEndOfAChainOfWaitsIsEvicted) {
  for (const Ranks& silent : {Ranks{}, Ranks{3}}) {
    const Scene scene{4, {{0, {1}}, {1, {2}}, {2, {3}}}, silent};
    EXPECT_EQ(scene.judgedBy(0).evicted, Ranks{});
    EXPECT_EQ(scene.judgedBy(1).evicted, Ranks{});
    expectEviction(scene.judgedBy(2), {3}, 1);
  }
}

TEST(Judge, ARankThatNobodyAwaitsMayBeIdle) { expectEviction(Scene{3, {{0, {2}}}}.judgedBy(0), {2}, 1); }

TEST(Judge, TimeDoesNotCountWhileTheWholeJobIsStopped) {
  for (const double pause : {5.0, 1000.0}) {
    const Scene::Outcome outcome = Scene{.ranks = 2, .waits = {{0, {1}}}, .pause = pause}.judgedBy(0);
    EXPECT_EQ(outcome.evicted, Ranks{1});
    EXPECT_GE(outcome.time, kTimeout);
  }
}

TEST(Judge, ACutTakesItsWholeSideAndTheSmallerSideWaitsLonger) {
  expectEviction(Scene{5, {{0, {3}}}, {3, 4}}.judgedBy(0), {3, 4}, 1);
  expectEviction(Scene{5, {{4, {0}}}, {0, 1, 2}}.judgedBy(4), {0, 1, 2}, 1.5);
}

// Or a cut that heals soon would cost the larger side the one rank that was awaited.
TEST(Judge, SoItDoesIfTheCutComesInTheMidstOfAWait) {
  for (const double from : {0.1, 0.3, 0.4}) {
    expectEviction(
        Scene{.ranks = 4, .waits = {{0, {2}}}, .silent = {1, 2, 3}, .silentFrom = from * kTimeout}.judgedBy(
            0),
        {1, 2, 3}, 1.5);
  }
}

TEST(Judge, AnEngineThatSeldomGetsToSayThatItWaitsIsStillReleased) {
  for (const int tenths : {3, 4, 10}) {
    const Scene::Outcome outcome =
        Scene{.ranks = 3, .waits = {{2, {0}}}, .silent = {0, 1}, .tenthsBetweenMarks = tenths}.judgedBy(2);
    EXPECT_EQ(outcome.evicted, (Ranks{0, 1}));
    EXPECT_LT(outcome.time, 2 * kTimeout);
  }
}

// Rank 1 has lost its link, with or without having acknowledged, while its host still answers.
TEST(Judge, ARankWhoseLinkIsDownIsEvictedAndEvictsNobody) {
  const Scene scene{4, {{0, {1, 2, 3}}, {1, {2, 3}}, {2, {1}}, {3, {1}}}};
  EXPECT_EQ(scene.judgedBy(1).evicted, Ranks{});
  for (const int rank : {0, 2, 3}) expectEviction(scene.judgedBy(rank), {1}, 1.2);
}

TEST(Judge, AConnectionThatEndsIsADeathOnlyIfItsRankDoesNotAnswer) {
  expectEviction(Scene{2, {{0, {1}}}, {1}, {1}}.judgedBy(0), {1}, 0.04);
  expectEviction(Scene{2, {{0, {1}}}, {}, {1}}.judgedBy(0), {1}, 1);
}

}  // namespace
}  // namespace epccl::health
