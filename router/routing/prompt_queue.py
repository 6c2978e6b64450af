"""The prompts that a router has sent to one worker, and that the worker has yet to compute."""

from dataclasses import dataclass

from kvrelay.common.pacing import WorkerPacing

# Prompts that have not finished count for at least this share of their predicted time.
_MIN_SHARE_LEFT = 0.25


@dataclass(eq=False)
class QueuedPrompt:
    """One prompt on a worker. The tokens from position `start` up to `stop` are left."""

    start: int
    stop: int
    priority: int
    sent_s: float


class PromptQueue:
    """A router's view of one worker's prompts, from which it predicts a new prompt's wait."""

    def __init__(self) -> None:
        self._prompts: dict[QueuedPrompt, None] = {}  # An ordered set, oldest first.
        self._known_at_s = 0.0  # When the prompts' `start` positions were last up to date.

    def __len__(self) -> int:
        return len(self._prompts)

    def add(self, prompt: QueuedPrompt) -> None:
        if not self._prompts:
            self._known_at_s = prompt.sent_s
        self._prompts[prompt] = None

    def note_progress(self, prompt: QueuedPrompt, tokens_to_go: int, now_s: float) -> None:
        """Record how many of a prompt's tokens the worker has left. At 0, remove the prompt."""
        if prompt in self._prompts:
            prompt.start, self._known_at_s = max(prompt.stop - tokens_to_go, 0), now_s
            if not tokens_to_go:
                self.remove(prompt)

    def remove(self, prompt: QueuedPrompt) -> None:
        """Forget a prompt. A second call does nothing."""
        self._prompts.pop(prompt, None)

    def idle_s(self, now_s: float) -> float:
        """The time since the worker last had a prompt from this router. 0 while it has one."""
        return 0.0 if self._prompts else now_s - self._known_at_s

    def wait_s(self, pacing: WorkerPacing, priority: int, target_s: float, now_s: float) -> float:
        """How long a new prompt of this `priority` would wait for the prompts ahead of it.

        A prompt is ahead if its priority number is no higher, and it was sent within the TTFT
        target `target_s`. An older prompt has missed its deadline, so the worker postpones it.
        """
        work_s = 0.0
        for prompt in reversed(self._prompts):
            if now_s - prompt.sent_s > target_s:
                break
            if prompt.priority <= priority:
                work_s += pacing.prompt_s(prompt.start, prompt.stop)
        # A decode worker reports no progress within a prompt, so subtract the time that has passed.
        return max(work_s - (now_s - self._known_at_s), work_s * _MIN_SHARE_LEFT)
