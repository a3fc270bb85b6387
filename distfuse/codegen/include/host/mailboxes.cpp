// Mail between the blocks of a cluster. It lands as early as it may: when it is sent.
//
// Mail is also how a block learns what the others are done with. Each piece carries the epochs
// that its sender knows them to have reached, and whoever awaits it then knows as much.

#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

constexpr int max_mailboxes = 64;  // in a block

// Epochs only grow, so what is left here from an earlier cluster says nothing of this one.
struct Knowledge {
  Epoch reached[max_cluster];

  void learn(const Knowledge& other) {
    for (int rank = 0; rank < max_cluster; ++rank)
      if (reached[rank] < other.reached[rank]) reached[rank] = other.reached[rank];
  }
};

struct Mailbox {
  int offset;
  int opener;
  Epoch opening_epoch;
  unsigned opening_arrivals;  // the next cluster barrier shows it open

  unsigned rounds_ended;
  bool announced;  // in the current round, as are the bytes
  int expected_bytes, received_bytes;
  Knowledge incoming, delivered;

  // Counts of rounds.
  unsigned awaited_by_any, awaited_by_all, awaited_by[max_threads];
};

struct Office {
  Mailbox mailboxes[max_mailboxes];
  int count;
  bool closed;
  Knowledge known_to_any, known_to_all, known_to[max_threads];

  Mailbox* begin() { return mailboxes; }
  Mailbox* end() { return mailboxes + count; }
};

Office offices[max_cluster];

Office& own_office() { return offices[running_rank()]; }

Request check_mailbox(void* mailboxes, int box, int rank) {
  return check_shared(mailboxes, box, sizeof(long long), sizeof(long long), rank);
}

bool is_seen_open(const Mailbox& mailbox, int rank) {
  if (cluster_waits() > mailbox.opening_arrivals) return true;
  return rank == running_rank() &&
         (mailbox.opener == running_thread() || mailbox.opening_epoch < current_epoch());
}

Mailbox& find_mailbox(void* mailboxes, int box, int rank, const char* deed) {
  int offset = check_mailbox(mailboxes, box, rank).offset;
  for (Mailbox& mailbox : offices[rank])
    if (mailbox.offset == offset && is_seen_open(mailbox, rank)) return mailbox;
  fail("%s mailbox %d of the block of rank %d before a cluster barrier has shown it open", deed,
       box, rank);
}

void end_round_if_complete(Mailbox& mailbox, int box, int rank) {
  if (!mailbox.announced || mailbox.received_bytes < mailbox.expected_bytes) return;
  if (mailbox.received_bytes > mailbox.expected_bytes)
    fail("round %u of mailbox %d of the block of rank %d gets %d bytes, and expects only %d",
         mailbox.rounds_ended, box, rank, mailbox.received_bytes, mailbox.expected_bytes);
  ++mailbox.rounds_ended;
  mailbox.announced = false;
  mailbox.received_bytes = 0;
  mailbox.delivered = mailbox.incoming;
}

[[noreturn]] void report_missing_mail(const Mailbox& mailbox, int box) {
  if (!mailbox.announced)
    fail("deadlock: awaits round %u of mailbox %d, for which no thread calls expect_mail",
         mailbox.rounds_ended, box);
  fail("deadlock: awaits round %u of mailbox %d, which gets %d of its %d bytes",
       mailbox.rounds_ended, box, mailbox.received_bytes, mailbox.expected_bytes);
}

Knowledge own_knowledge() {
  Knowledge knowledge = own_office().known_to_all;
  knowledge.learn(own_office().known_to[running_thread()]);
  knowledge.reached[running_rank()] = current_epoch();
  return knowledge;
}

}  // namespace

void forget_mailboxes() {
  for (Office& office : offices) {
    office.count = 0;
    office.closed = false;
  }
}

void open_mailbox(void* mailboxes, int box) {
  Request request = check_mailbox(mailboxes, box, running_rank());
  track_opening(request);
  Office& office = own_office();
  if (office.count == max_mailboxes)
    fail("the emulator tracks at most %d mailboxes", max_mailboxes);
  office.mailboxes[office.count++] = {request.offset, running_thread(), current_epoch(),
                                      cluster_arrivals()};
}

void send(void* array, long long index, const void* value, int bytes, void* mailboxes, int box,
          int rank) {
  if (rank < 0 || rank >= cluster_size())
    fail("sends to rank %d in a cluster of %d blocks", rank, cluster_size());
  Mailbox& mailbox = find_mailbox(mailboxes, box, rank, "sends to");
  if (offices[rank].closed) fail("sends to the block of rank %d, which has exited", rank);

  Request request = check_shared(array, index, bytes, bytes, rank);
  Knowledge knowledge = own_knowledge();
  Round round{int(&mailbox - offices[rank].mailboxes), mailbox.rounds_ended};
  track_mail(request, rank, round, knowledge.reached[rank]);
  memcpy(request.address, value, bytes);
  mailbox.incoming.learn(knowledge);
  mailbox.received_bytes += bytes;
  end_round_if_complete(mailbox, box, rank);
}

void expect_mail(void* mailboxes, int box, int bytes) {
  Mailbox& mailbox = find_mailbox(mailboxes, box, running_rank(), "expects mail in");
  if (mailbox.announced)
    fail("a second expect_mail in round %u of mailbox %d", mailbox.rounds_ended, box);
  mailbox.announced = true;
  mailbox.expected_bytes = bytes;
  end_round_if_complete(mailbox, box, running_rank());
}

void await_mail(void* mailboxes, int box, int parity) {
  if (parity != 0 && parity != 1) fail("a round's parity is 0 or 1, not %d", parity);
  Mailbox& mailbox = find_mailbox(mailboxes, box, running_rank(), "awaits");
  while (int(mailbox.rounds_ended % 2) == parity)
    if (!wait_for_change(mailbox.rounds_ended)) report_missing_mail(mailbox, box);
  mailbox.awaited_by_any = mailbox.awaited_by[running_thread()] = mailbox.rounds_ended;
  own_office().known_to[running_thread()].learn(mailbox.delivered);
  own_office().known_to_any.learn(mailbox.delivered);
}

void share_mail() {
  Office& office = own_office();
  office.known_to_all = office.known_to_any;
  for (Mailbox& mailbox : office) mailbox.awaited_by_all = mailbox.awaited_by_any;
}

// Mail that no thread has awaited could as well have come after the block's exit.
void close_mailboxes() {
  Office& office = own_office();
  office.closed = true;
  for (Mailbox& mailbox : office)
    if (mailbox.received_bytes > 0 || mailbox.awaited_by_any < mailbox.rounds_ended)
      fail("its block has exited without awaiting all mail that is sent to it");
}

bool has_awaited(Round round) {
  const Mailbox& mailbox = own_office().mailboxes[round.mailbox];
  return mailbox.awaited_by[running_thread()] > round.number ||
         mailbox.awaited_by_all > round.number;
}

bool anyone_has_awaited(int rank, Round round) {
  return offices[rank].mailboxes[round.mailbox].awaited_by_any > round.number;
}

}  // namespace df::emulator
