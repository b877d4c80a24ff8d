"""Stop strings, found in text that comes in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    >>> stops = StopFilter(["END"])
    >>> [stops.add(piece) for piece in ("The E", "lk. E", "ND of it")], stops.found
    (['The ', 'Elk. ', ''], True)
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def add(self, piece: str, *, last: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        text = self._held + piece
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(places)]
        starts = () if last else (_start_of_beginning(stop, text) for stop in self._stops)
        safe = min(starts, default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_beginning(stop: str, text: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
