// Gates, and mailboxes, which are gates of one arrival. Mail and boxes land as early as they may:
// when they are sent. They count as the gate's writes, which are over once their round has ended.

#include <stdio.h>
#include <string.h>

#include "launch.h"

namespace df::emulator {

struct Gate {
  int offset, index, rank, agent;
  int arrivals;  // in each round
  Stamp opening;
  unsigned opening_arrivals;  // the next cluster barrier shows it open

  unsigned rounds_ended;
  Stamp ends[2];  // of the latest even and odd rounds
  int arrived, expected_bytes, received_bytes;  // in the current round
  Clock incoming, delivered;

  // Counts of rounds. What comes from outside could as well come after the block's exit.
  unsigned awaited, fed_from_outside;
};

namespace {

struct Gates {
  Gate gates[max_gates];
  int count;
  bool closed;

  Gate* begin() { return gates; }
  Gate* end() { return gates + count; }
};

Gates gates_of[max_cluster];

Request check_gate(void* gates, int index, int rank) {
  return check_shared(gates, index, sizeof(long long), sizeof(long long), rank);
}

Name round_name(const Gate& gate, unsigned round) {
  Name name;
  snprintf(name.text, sizeof name.text, "round %u of gate %d at offset %d of the block of rank %d",
           round, gate.index, gate.offset - 8 * gate.index, gate.rank);
  return name;
}

bool is_seen_open(const Gate& gate) {
  return cluster_waits() > gate.opening_arrivals ||
         (gate.rank == running_rank() && knows(gate.opening));
}

// Sooner, an arrival would count towards the round before, and a wait would return at once.
void check_begun(const Gate& gate, unsigned round, const char* deed) {
  if (round > 0 && !knows(gate.ends[(round - 1) % 2]))
    fail("race: %s %s, and nothing shows that the round before has ended", deed,
         round_name(gate, round).text);
}

void join_round(Gate& gate, const char* deed) {
  check_begun(gate, gate.rounds_ended, deed);
  record_knowledge(gate.incoming);
}

void end_round_if_complete(Gate& gate) {
  if (gate.arrived < gate.arrivals || gate.received_bytes < gate.expected_bytes) return;
  if (gate.received_bytes > gate.expected_bytes)
    fail("%s gets %d bytes, and expects only %d", round_name(gate, gate.rounds_ended).text,
         gate.received_bytes, gate.expected_bytes);
  gate.ends[gate.rounds_ended++ % 2] = stamp_of(gate.agent);
  gate.arrived = gate.expected_bytes = gate.received_bytes = 0;
  record_deeds(gate.incoming, gate.agent);
  gate.delivered = gate.incoming;
}

void count_arrival(Gate& gate) {
  join_round(gate, "arrives in");
  if (++gate.arrived > gate.arrivals)
    fail("%s gets more than its %d arrivals", round_name(gate, gate.rounds_ended).text,
         gate.arrivals);
  end_round_if_complete(gate);
}

}  // namespace

void forget_gates() {
  for (Gates& gates : gates_of) {
    gates.count = 0;
    gates.closed = false;
  }
}

void open_gate(void* gates, int index, int arrivals) {
  int rank = running_rank();
  Gates& own = gates_of[rank];
  if (arrivals < 1 || arrivals >= 1 << 20) fail("a gate cannot count %d arrivals", arrivals);
  if (own.count == max_gates) fail("the emulator tracks at most %d gates", max_gates);
  track_write(check_gate(gates, index, rank), Content::gate, running_agent());
  int agent = first_gate + rank * max_gates + own.count;
  own.gates[own.count++] = {check_gate(gates, index, 0).offset, index, rank, agent, arrivals,
                            stamp_of(running_agent()), cluster_arrivals()};
}

Gate& find_gate(void* gates, int index, int rank, const char* deed) {
  if (rank < 0 || rank >= cluster_size())
    fail("%s rank %d in a cluster of %d blocks", deed, rank, cluster_size());
  int offset = check_gate(gates, index, 0).offset;
  for (Gate& gate : gates_of[rank]) {
    if (gate.offset != offset || !is_seen_open(gate)) continue;
    if (gates_of[rank].closed) fail("%s the block of rank %d, which has exited", deed, rank);
    return gate;
  }
  fail("%s gate %d of the block of rank %d before a %s has shown it open", deed, index, rank,
       rank == running_rank() ? "barrier" : "cluster barrier");
}

void arrive(void* gates, int index, int rank, int bytes) {
  Gate& gate = find_gate(gates, index, rank, "arrives at");
  if (bytes < 0 || bytes >= 1 << 20) fail("a gate cannot count %d bytes", bytes);
  if (rank != running_rank()) gate.fed_from_outside = gate.rounds_ended + 1;
  gate.expected_bytes += bytes;
  record_deeds(gate.incoming, running_agent());
  count_arrival(gate);
}

void arrive_after_copies(void* gates, int index) {
  Gate& gate = find_gate(gates, index, running_rank(), "arrives at");
  land_all_copies(gate.agent);
  gate.fed_from_outside = gate.rounds_ended + 1;
  count_arrival(gate);
}

void deliver(Gate& gate, const Request& request, const void* bytes) {
  track_write(request, Content::data, gate.agent);
  memcpy(request.address, bytes, request.bytes);
  join_round(gate, "sends bytes in");
  gate.fed_from_outside = gate.rounds_ended + 1;
  gate.received_bytes += request.bytes;
  end_round_if_complete(gate);
}

void send(void* array, long long index, const void* value, int bytes, void* mailboxes, int box,
          int rank) {
  Gate& gate = find_gate(mailboxes, box, rank, "sends to");
  deliver(gate, check_shared(array, index, bytes, bytes, rank), value);
}

void await_gate(void* gates, int index, int parity) {
  if (parity != 0 && parity != 1) fail("a round's parity is 0 or 1, not %d", parity);
  Gate& gate = find_gate(gates, index, running_rank(), "awaits");
  while (int(gate.rounds_ended % 2) == parity)
    if (!wait_for_change(gate.rounds_ended))
      fail("deadlock: awaits %s, which gets %d of its %d arrivals and %d of its %d bytes",
           round_name(gate, gate.rounds_ended).text, gate.arrived, gate.arrivals,
           gate.received_bytes, gate.expected_bytes);
  if (gate.rounds_ended > 0) check_begun(gate, gate.rounds_ended - 1, "awaits");
  gate.awaited = gate.rounds_ended;
  learn(gate.delivered);
}

void close_gates() {
  gates_of[running_rank()].closed = true;
  for (Gate& gate : gates_of[running_rank()])
    if (gate.awaited < gate.fed_from_outside)
      fail("its block has exited without awaiting all that is sent to gate %d at offset %d",
           gate.index, gate.offset - 8 * gate.index);
}

}  // namespace df::emulator
