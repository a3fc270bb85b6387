// Emulates mbarriers and DSMEM stores. To expose races, DSMEM stores and TMA loads write as early
// as they may: when they are issued. They count as the mbarrier's writes, which a thread is ordered
// after only once it has waited for their phase.

#include <stdio.h>
#include <string.h>

#include "launch.h"

namespace df::emulator {

struct Mbarrier {
  int offset, index, rank, agent;
  int arrivals;  // in each phase
  Stamp init;
  unsigned init_arrivals;  // the cluster barrier after this many makes the init visible

  unsigned phases_completed;
  Stamp ends[2];  // of the latest even and odd phases
  int arrived, expected_bytes, received_bytes;  // in the current phase
  Clock incoming, delivered;

  // These count phases. The block must wait for every phase that an asynchronous or remote
  // operation takes part in, since that could otherwise come after the block has exited.
  unsigned waited_for, must_wait_for;
};

namespace {

struct BlockMbarriers {
  Mbarrier mbarriers[max_mbarriers];
  int count;
  bool has_exited;

  Mbarrier* begin() { return mbarriers; }
  Mbarrier* end() { return mbarriers + count; }
};

BlockMbarriers mbarriers_of[max_cluster];

Request check_mbarrier(void* mbarriers, int index, int rank) {
  return check_shared(mbarriers, index, sizeof(long long), sizeof(long long), rank);
}

Name phase_name(const Mbarrier& bar, unsigned phase) {
  Name name;
  snprintf(name.text, sizeof name.text, "phase %u of mbarrier %d at offset %d of the block of rank %d",
           phase, bar.index, bar.offset - 8 * bar.index, bar.rank);
  return name;
}

bool is_init_visible(const Mbarrier& bar) {
  return cluster_waits() > bar.init_arrivals ||
         (bar.rank == running_rank() && is_ordered_after(bar.init));
}

// The running thread must be ordered after the previous phase's completion. Otherwise, on a GPU, an
// arrival could count towards that phase, and a wait could return at once.
void check_begun(const Mbarrier& bar, unsigned phase, const char* action) {
  if (phase > 0 && !is_ordered_after(bar.ends[(phase - 1) % 2]))
    fail("race: %s %s, and nothing shows that the previous phase has completed", action,
         phase_name(bar, phase).text);
}

void join_phase(Mbarrier& bar, const char* action) {
  check_begun(bar, bar.phases_completed, action);
  release_clock(bar.incoming);
}

void end_phase_if_complete(Mbarrier& bar) {
  if (bar.arrived < bar.arrivals || bar.received_bytes < bar.expected_bytes) return;
  if (bar.received_bytes > bar.expected_bytes)
    fail("%s gets %d bytes, and expects only %d", phase_name(bar, bar.phases_completed).text,
         bar.received_bytes, bar.expected_bytes);
  bar.ends[bar.phases_completed++ % 2] = stamp_of(bar.agent);
  bar.arrived = bar.expected_bytes = bar.received_bytes = 0;
  release_accesses(bar.incoming, bar.agent);
  bar.delivered = bar.incoming;
}

void count_arrival(Mbarrier& bar) {
  join_phase(bar, "arrives in");
  if (++bar.arrived > bar.arrivals)
    fail("%s gets more than its %d arrivals", phase_name(bar, bar.phases_completed).text,
         bar.arrivals);
  end_phase_if_complete(bar);
}

}  // namespace

void reset_mbarriers() {
  for (BlockMbarriers& mbarriers : mbarriers_of) {
    mbarriers.count = 0;
    mbarriers.has_exited = false;
  }
}

void mbarrier_init(void* mbarriers, int index, int arrivals) {
  int rank = running_rank();
  BlockMbarriers& own = mbarriers_of[rank];
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier cannot count %d arrivals", arrivals);
  if (own.count == max_mbarriers) fail("the emulator tracks at most %d mbarriers", max_mbarriers);
  track_write(check_mbarrier(mbarriers, index, rank), Content::mbarrier, running_agent());
  int agent = first_mbarrier + rank * max_mbarriers + own.count;
  own.mbarriers[own.count++] = {check_mbarrier(mbarriers, index, 0).offset, index, rank, agent,
                                arrivals, stamp_of(running_agent()), cluster_arrivals()};
}

Mbarrier& find_mbarrier(void* mbarriers, int index, int rank, const char* action) {
  if (rank < 0 || rank >= cluster_size())
    fail("%s rank %d in a cluster of %d blocks", action, rank, cluster_size());
  int offset = check_mbarrier(mbarriers, index, 0).offset;
  for (Mbarrier& bar : mbarriers_of[rank]) {
    if (bar.offset != offset || !is_init_visible(bar)) continue;
    if (mbarriers_of[rank].has_exited) fail("%s the block of rank %d, which has exited", action, rank);
    return bar;
  }
  fail("%s mbarrier %d of the block of rank %d before a %s has made its init visible", action,
       index, rank, rank == running_rank() ? "barrier" : "cluster barrier");
}

void mbarrier_arrive(void* mbarriers, int index, int rank, int bytes) {
  Mbarrier& bar = find_mbarrier(mbarriers, index, rank, "arrives on");
  if (bytes < 0 || bytes >= 1 << 20) fail("an mbarrier cannot count %d bytes", bytes);
  if (rank != running_rank()) bar.must_wait_for = bar.phases_completed + 1;
  bar.expected_bytes += bytes;
  release_accesses(bar.incoming, running_agent());
  count_arrival(bar);
}

void cp_async_mbarrier_arrive(void* mbarriers, int index) {
  Mbarrier& bar = find_mbarrier(mbarriers, index, running_rank(), "arrives on");
  complete_all_cp_async(bar.agent);
  bar.must_wait_for = bar.phases_completed + 1;
  count_arrival(bar);
}

void complete_tx(Mbarrier& bar, const Request& request, const void* bytes) {
  track_write(request, Content::data, bar.agent);
  memcpy(request.address, bytes, request.bytes);
  join_phase(bar, "sends bytes in");
  bar.must_wait_for = bar.phases_completed + 1;
  bar.received_bytes += request.bytes;
  end_phase_if_complete(bar);
}

void dsmem_store(void* array, long long index, const void* value, int bytes, void* mbarriers,
                 int which, int rank) {
  Mbarrier& bar = find_mbarrier(mbarriers, which, rank, "sends to");
  complete_tx(bar, check_shared(array, index, bytes, bytes, rank), value);
}

void mbarrier_wait(void* mbarriers, int index, int parity) {
  if (parity != 0 && parity != 1) fail("a phase's parity is 0 or 1, not %d", parity);
  Mbarrier& bar = find_mbarrier(mbarriers, index, running_rank(), "waits on");
  while (int(bar.phases_completed % 2) == parity)
    if (!wait_for_change(bar.phases_completed))
      fail("deadlock: waits on %s, which gets %d of its %d arrivals and %d of its %d bytes",
           phase_name(bar, bar.phases_completed).text, bar.arrived, bar.arrivals,
           bar.received_bytes, bar.expected_bytes);
  if (bar.phases_completed > 0) check_begun(bar, bar.phases_completed - 1, "waits on");
  bar.waited_for = bar.phases_completed;
  acquire_clock(bar.delivered);
}

void retire_mbarriers() {
  mbarriers_of[running_rank()].has_exited = true;
  for (Mbarrier& bar : mbarriers_of[running_rank()])
    if (bar.waited_for < bar.must_wait_for)
      fail("its block has exited without waiting for all that is sent to mbarrier %d at offset %d",
           bar.index, bar.offset - 8 * bar.index);
}

}  // namespace df::emulator
