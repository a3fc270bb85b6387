"""What only nvFuser's programs need: the scheduling hooks, `fd.sched` and `fd.segment`."""
