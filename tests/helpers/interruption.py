"""Interrupts a training loop."""

from slotseg.training import loop


def interrupt_training(monkeypatch, call_number):
    """Checkpoints every step, and raises `KeyboardInterrupt` on one call of `step`.

    Returns a list that gains an item with each call.
    """
    original_step, calls = loop.TrainingSession.step, []

    def run_or_interrupt_step(session):
        calls.append(session.step_count)
        if len(calls) == call_number:
            raise KeyboardInterrupt
        original_step(session)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop.TrainingSession, "step", run_or_interrupt_step)
    return calls
