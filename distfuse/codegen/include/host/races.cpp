// Remembers who touched each byte of shared memory, and refuses accesses that nothing orders.

#include <stdio.h>
#include <stdlib.h>

#include "launch.h"

namespace df::emulator {
namespace {

enum class Content : uint8_t { stored, copy_in_flight, mail, mailbox };

// Epochs only grow, so shadows are never cleared: one from before `first_epoch` means nothing.
struct Shadow {
  Epoch write_epoch, read_epoch;
  short writer;
  short first_reader, other_reader;  // a writer differs from one of them if from any reader
  Content content;
  Round round;  // that brought the mail
};

struct Shadows {
  Shadow *first, *last;
  Shadow* begin() const { return first; }
  Shadow* end() const { return last; }
};

Shadow* shadows;  // one per byte
Epoch epochs[max_cluster], first_epoch, latest_epoch;

Shadows shadows_of(int offset, int bytes) { return {shadows + offset, shadows + offset + bytes}; }
Shadows shadows_of(const Request& request) { return shadows_of(request.offset, request.bytes); }

[[noreturn]] void refuse_race(const Request& request, int rival, const char* deed) {
  char detail[192];
  snprintf(detail, sizeof detail, ": %s %s", thread_name(rival).text, deed);
  refuse(request, "race on a", detail);
}

[[noreturn]] void refuse_mail(const Request& request, int rank, const char* reason) {
  char detail[192];
  snprintf(detail, sizeof detail, ": this mail overwrites what the block of rank %d %s", rank,
           reason);
  refuse(request, "race on a", detail);
}

// That the latest write to the byte, which there must be, is over for the running thread.
inline void check_settled(const Request& request, const Shadow& byte, int thread, Epoch epoch) {
  if (byte.content == Content::stored) {
    if (byte.write_epoch == epoch && byte.writer != thread)
      refuse_race(request, byte.writer, "wrote there, with no barrier between");
  } else if (byte.content == Content::copy_in_flight) {
    refuse_race(request, byte.writer, "has started a copy to there, and not waited for it");
  } else if (byte.content == Content::mailbox) {
    refuse(request, "stray", ": a mailbox is open there");
  } else if (!has_awaited(byte.round)) {
    refuse(request, "race on a", ": mail goes there, in a round that this thread has not awaited");
  }
}

void track_read(const Request& request) {
  int thread = running_thread();
  Epoch epoch = current_epoch();
  for (Shadow& byte : shadows_of(request)) {
    if (byte.write_epoch < first_epoch)
      refuse(request, "uninitialised",
             cluster_size() == 1 ? ": nothing wrote there, or a barrier is missing"
                                 : ": nothing wrote there, a barrier is missing, or mail for there "
                                   "is in a round that this thread has not awaited");
    check_settled(request, byte, thread, epoch);
    if (byte.read_epoch != epoch) {
      byte.read_epoch = epoch;
      byte.first_reader = byte.other_reader = thread;
    } else if (byte.first_reader != thread) {
      byte.other_reader = thread;
    }
  }
}

void track_write(const Request& request, Content content) {
  int thread = running_thread();
  Epoch epoch = current_epoch();
  for (Shadow& byte : shadows_of(request)) {
    if (byte.write_epoch >= first_epoch) check_settled(request, byte, thread, epoch);
    if (byte.read_epoch == epoch) {
      int reader = byte.first_reader != thread ? byte.first_reader : byte.other_reader;
      if (reader != thread) refuse_race(request, reader, "read there, with no barrier between");
    }
    byte.write_epoch = epoch;
    byte.writer = thread;
    byte.content = content;
  }
}

}  // namespace

bool reserve_shadows(int bytes) {
  free(shadows);
  shadows = static_cast<Shadow*>(calloc(bytes, sizeof(Shadow)));
  return shadows;
}

void forget_accesses() {
  first_epoch = ++latest_epoch;
  for (Epoch& epoch : epochs) epoch = first_epoch;
}

void start_epoch() { epochs[running_rank()] = ++latest_epoch; }

Epoch current_epoch() { return epochs[running_rank()]; }

void track_access(const Request& request) {
  if (request.access == Access::read) track_read(request);
  else track_write(request, Content::stored);
}

void track_copy(const Request& request) { track_write(request, Content::copy_in_flight); }

// The copy now counts as a store, so other threads need a barrier after the wait.
void track_landing(int offset, int bytes) {
  Epoch epoch = current_epoch();
  for (Shadow& byte : shadows_of(offset, bytes)) {
    byte.write_epoch = epoch;
    byte.content = Content::stored;
  }
}

void track_opening(const Request& request) { track_write(request, Content::mailbox); }

// The sender knows that block `rank` has reached epoch `seen`, and so is done with earlier ones.
void track_mail(const Request& request, int rank, Round round, Epoch seen) {
  for (Shadow& byte : shadows_of(request)) {
    if (byte.write_epoch >= first_epoch) {
      if (byte.content == Content::mailbox) refuse(request, "stray", ": a mailbox is open there");
      if (byte.content == Content::mail && !anyone_has_awaited(rank, byte.round))
        refuse_mail(request, rank, "may still read: mail that it has yet to await");
      if (byte.read_epoch >= first_epoch && byte.read_epoch >= seen)
        refuse_mail(request, rank, "may still read: no mail from it shows a barrier since it read");
      if (byte.content == Content::copy_in_flight ||
          (byte.content == Content::stored && byte.write_epoch >= seen))
        refuse_mail(request, rank, "may still write: no mail from it shows a barrier since");
    }
    byte.write_epoch = epochs[rank];
    byte.content = Content::mail;
    byte.round = round;
  }
}

}  // namespace df::emulator
