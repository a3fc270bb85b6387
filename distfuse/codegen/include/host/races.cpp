// The race detector. It keeps a shadow record of the accesses to each byte of shared memory, and
// reports an access that is not ordered after a conflicting one.

#include <stdio.h>
#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

struct Shadow {
  Content content;
  Stamp write;
  int reads;  // since the write: the latest of a list in `reads`, or 0
};

// Lists share their tails, so bytes that were read together have equal shadows.
struct Read {
  Stamp stamp;
  int earlier;
};

std::vector<Shadow> shadows;  // one per byte
std::vector<Read> reads;

template <class T> bool equal(const T& a, const T& b) { return !memcmp(&a, &b, sizeof a); }

[[noreturn]] void refuse_race(const Request& request, int rival, const char* action) {
  char detail[192], block[32] = "";
  int rank = rival / max_threads;
  if (rank != running_rank()) snprintf(block, sizeof block, " of the block of rank %d", rank);
  snprintf(detail, sizeof detail, ": %s%s %s", thread_name(rival % max_threads).text, block, action);
  refuse(request, "race on a", detail);
}

// Checks that the running thread is ordered after the byte's latest write, if there is one.
void check_settled(const Request& request, const Shadow& byte) {
  if (byte.content == Content::mbarrier) refuse(request, "stray", ": an mbarrier lives there");
  if (byte.content == Content::copy_in_flight)
    refuse_race(request, byte.write.agent, "has started a cp.async to there, and not waited for it");
  if (byte.content == Content::nothing || is_ordered_after(byte.write)) return;
  if (byte.write.agent >= first_mbarrier)
    refuse(request, "race on a", ": bytes land there in a phase that this thread has not waited for");
  refuse_race(request, byte.write.agent, "wrote there, with no barrier or mbarrier between");
}

// Calls `change` only once for a run of equal shadows.
template <class Change> void change_shadows(int offset, int bytes, Change change) {
  for (Shadow *byte = &shadows[offset], *end = byte + bytes; byte < end;) {
    Shadow before = *byte, after = change(before);
    while (byte < end && equal(*byte, before)) *byte++ = after;
  }
}

}  // namespace

void reset_shadows(int bytes) {
  shadows.assign(bytes, {});
  reads.assign(1, {});
}

void track_read(const Request& request, Time started) {
  change_shadows(request.offset, request.bytes, [&](Shadow byte) {
    if (byte.content == Content::nothing)
      refuse(request, "uninitialised",
             ": nothing wrote there, a barrier is missing, or bytes land there in a phase that "
             "this thread has not waited for");
    check_settled(request, byte);
    if (byte.write.time > started)
      refuse(request, "race on a", ": it was overwritten before this thread waited for the read");
    // Drop the earlier reads that happen before this one: whatever follows it follows them too.
    Read read{stamp_of(running_agent()), byte.reads};
    while (read.earlier && is_ordered_after(reads[read.earlier].stamp))
      read.earlier = reads[read.earlier].earlier;
    if (!equal(read, reads.back())) reads.push_back(read);
    byte.reads = reads.size() - 1;
    return byte;
  });
}

void track_write(const Request& request, Content content, int agent) {
  change_shadows(request.offset, request.bytes, [&](Shadow byte) {
    for (int read = byte.reads; read; read = reads[read].earlier)
      if (!is_ordered_after(reads[read].stamp))
        refuse_race(request, reads[read].stamp.agent,
                    "read there, with no barrier or mbarrier between");
    check_settled(request, byte);
    return Shadow{content, stamp_of(agent)};
  });
}

void track_cp_async_write(int offset, int bytes, int agent) {
  change_shadows(offset, bytes, [&](Shadow) { return Shadow{Content::data, stamp_of(agent)}; });
}

}  // namespace df::emulator
