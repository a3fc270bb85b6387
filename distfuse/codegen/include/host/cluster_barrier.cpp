// Emulates the barrier among all threads of a cluster that have not returned. Its arrival is
// relaxed: it makes the initialisation of mbarriers visible, and orders no other access.

#include "launch.h"

namespace df::emulator {
namespace {

struct Member { unsigned arrivals, waits; };

Member members[max_cluster][max_threads];
int member_count, missing_members;
unsigned barriers_complete;

Member& own_member() { return members[running_rank()][running_thread()]; }

void count_arrival() {
  if (--missing_members > 0) return;
  ++barriers_complete;
  missing_members = member_count;
}

}  // namespace

void reset_cluster_barrier(int threads) {
  member_count = missing_members = threads;
  barriers_complete = 0;
}

void join_cluster_barrier() { own_member() = {}; }

void leave_cluster_barrier() {
  --member_count;
  if (own_member().arrivals == barriers_complete) count_arrival();
}

unsigned cluster_arrivals() { return own_member().arrivals; }

unsigned cluster_waits() { return own_member().waits; }

void cluster_arrive() {
  Member& member = own_member();
  if (member.arrivals != member.waits)
    fail("a second cluster_arrive, with no cluster_wait between");
  ++member.arrivals;
  count_arrival();
}

void cluster_wait() {
  Member& member = own_member();
  if (member.arrivals == member.waits)
    fail("deadlock: a cluster_wait with no cluster_arrive before");
  if (barriers_complete < member.arrivals && !wait_for_change(barriers_complete))
    fail("deadlock: waits at a cluster barrier that %d threads never reach", missing_members);
  ++member.waits;
}

}  // namespace df::emulator
