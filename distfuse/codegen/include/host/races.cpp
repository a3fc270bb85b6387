// Remembers who touched each byte of shared memory, and refuses accesses that nothing orders.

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

[[noreturn]] void refuse_race(const Request& request, int rival, const char* deed) {
  char detail[192], block[32] = "";
  int rank = rival / max_threads;
  if (rank != running_rank()) snprintf(block, sizeof block, " of the block of rank %d", rank);
  snprintf(detail, sizeof detail, ": %s%s %s", thread_name(rival % max_threads).text, block, deed);
  refuse(request, "race on a", detail);
}

// That the latest write to the byte, if there is one, is over for the running thread.
void check_settled(const Request& request, const Shadow& byte) {
  if (byte.content == Content::gate) refuse(request, "stray", ": a gate is open there");
  if (byte.content == Content::copy_in_flight)
    refuse_race(request, byte.write.agent, "has started a copy to there, and not waited for it");
  if (byte.content == Content::nothing || knows(byte.write)) return;
  if (byte.write.agent >= first_gate)
    refuse(request, "race on a", ": bytes land there in a round that this thread has not awaited");
  refuse_race(request, byte.write.agent, "wrote there, with no barrier or gate between");
}

// Calls `change` only once for a run of equal shadows.
template <class Change> void change_shadows(int offset, int bytes, Change change) {
  for (Shadow *byte = &shadows[offset], *end = byte + bytes; byte < end;) {
    Shadow before = *byte, after = change(before);
    while (byte < end && equal(*byte, before)) *byte++ = after;
  }
}

}  // namespace

void forget_accesses(int bytes) {
  shadows.assign(bytes, {});
  reads.assign(1, {});
}

void track_read(const Request& request, Time started) {
  change_shadows(request.offset, request.bytes, [&](Shadow byte) {
    if (byte.content == Content::nothing)
      refuse(request, "uninitialised",
             ": nothing wrote there, a barrier is missing, or bytes land there in a round that "
             "this thread has not awaited");
    check_settled(request, byte);
    if (byte.write.time > started)
      refuse(request, "race on a", ": it was overwritten before this thread waited for the read");
    // Whoever learns of this read learns of those that its thread knows of.
    Read read{stamp_of(running_agent()), byte.reads};
    while (read.earlier && knows(reads[read.earlier].stamp))
      read.earlier = reads[read.earlier].earlier;
    if (!equal(read, reads.back())) reads.push_back(read);
    byte.reads = reads.size() - 1;
    return byte;
  });
}

void track_write(const Request& request, Content content, int agent) {
  change_shadows(request.offset, request.bytes, [&](Shadow byte) {
    for (int read = byte.reads; read; read = reads[read].earlier)
      if (!knows(reads[read].stamp))
        refuse_race(request, reads[read].stamp.agent,
                    "read there, with no barrier or gate between");
    check_settled(request, byte);
    return Shadow{content, stamp_of(agent)};
  });
}

void track_landing(int offset, int bytes, int agent) {
  change_shadows(offset, bytes, [&](Shadow) { return Shadow{Content::data, stamp_of(agent)}; });
}

}  // namespace df::emulator
