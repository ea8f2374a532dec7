"""One Atari console, on ale-py's `ALEInterface`, that can be saved and restored exactly.

ALE's own saved state leaves out three things that later frames depend on:

- Whether a frame is half done, as when Q*bert starts, or while 3D Tic-Tac-Toe thinks.
- The two frame buffers. A frame that is cut short shows old pixels, as Q*bert's next one does.
- Where the objects are drawn, until a game next moves them, as in Yars' Revenge.

No method sets these, but a program on the console can. So `restore` first runs a few tiny ones.
They cannot draw the old pixels, so they fill each buffer with a marker, and wherever a marker
later shows, the saved pixel takes its place.
"""

import functools
from typing import Any

import numpy as np

from ..host.stepper import RefusalError

ALE_PY = "0.12.1"  # The places below are those of this version's saved states.
NOOP, FIRE = 0, 1  # Among the console's 18 actions.
_STATE_BYTES = 9216  # Room for ALE's state, whose length varies, in any game.
_MARKERS = 0xFB, 0xFD  # A game's colours are even numbers.

# 6502 programs. Storing NUSIZ0, NUSIZ1 and CTRLPF makes the TIA work out where its objects are.
_PLACE = bytes.fromhex("8504 8605 840a")
_FILL = _PLACE + bytes.fromhex("8502 4c8600")  # Wait for line after line, until the frame ends.
_STALL = _PLACE + bytes.fromhex("4c8600")  # Loop, so that the frame stays half done.
_END_FRAME = bytes.fromhex("8500")  # Clear VSYNC, with nothing drawn.

# Places among the words that Stella saves of the processor, and of the TIA.
_A_X_Y, _PC, _STATUS = slice(3), 5, 13
_DISPLAY_START, _DISPLAY_STOP, _DRAWN_TO, _LEFT_IN_LINE, _LAST_LINES = range(1, 6)
_BACKGROUND, _SIZES, _POSITIONS = 16, [11, 12, 17], slice(41, 46)
_TRUE, _FALSE = 0xFAB1FAB2, 0xBAD1BAD2


class _State:
    """ALE's saved state, with views of the parts that are read or changed here."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = bytearray(data)
        self.cycles, self.cpu = self._words(b"System", 1), self._words(b"M6502Low", 14)
        self.ram, self.tia = self._words(b"M6532", 129)[1:], self._words(b"TIA", 54)

    def _words(self, device: bytes, count: int) -> np.ndarray:
        label = len(device).to_bytes(4, "little") + device
        return np.frombuffer(self.data, "<u4", count, self.data.index(label) + len(label))

    @property
    def is_mid_frame(self) -> bool:
        return not self.cpu[_STATUS] & 1  # The end of a frame stops the processor.


class Console:
    """A loaded game, with no chance of its own.

    Attributes:
        screen, earlier: the last two frames, as indices into the `palette`. Each frame is written
            in the array of the one before the last.
        variation: the mode and the difficulty, each None if it is the game's own.
    """

    def __init__(self, rom: str, mode: int | None, difficulty: int | None) -> None:
        ale_py = _ale_py()
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.loadROM(ale_py.roms.get_rom_path(rom))
        own = ale.cloneState()
        self.variation = {
            "mode": None if mode == own.getCurrentMode() else mode,
            "difficulty": None if difficulty == own.getDifficulty() else difficulty,
        }
        for name, known, choose in (
            ("mode", ale.getAvailableModes(), ale.setMode),
            ("difficulty", ale.getAvailableDifficulties(), ale.setDifficulty),
        ):
            if (value := self.variation[name]) in known:
                choose(value)
            elif value is not None:
                raise RefusalError(f"{rom} has no {name} {value}. Choose from {known}.")
        self.screen, self.earlier = np.zeros((2, *ale.getScreenDims()), np.uint8)
        self._old_pixels: np.ndarray | None = None  # What each marker stands for.
        self._switched_on = self._clone()
        self._blank = _blanked(self._switched_on)

    def act(self, action: int, paddle_strength: float) -> int:
        """Play one frame, and give its score."""
        score = self.ale.act(action, paddle_strength)
        self.screen, self.earlier = self.earlier, self.screen
        self._read(self.screen)
        return score

    def _read(self, screen: np.ndarray) -> None:
        self.ale.getScreen(screen)
        if self._old_pixels is not None and screen.max() >= _MARKERS[0]:
            for marker, pixels in zip(_MARKERS, self._old_pixels, strict=True):
                np.copyto(screen, pixels, where=screen == marker)

    def reset(self, afresh: bool = False) -> None:
        """Start a new game. As on a real console, it may depend on what the last one left.

        With `afresh` it does not, as after loading the ROM again, which is a thousand times slower.
        """
        if afresh:
            self._put(self._switched_on, np.stack([self.screen] * 2))
        self.ale.reset_game()
        self._old_pixels = None
        self._read(self.screen)

    @property
    def saved_bytes(self) -> int:
        """The length of what `save` gives."""
        return _STATE_BYTES + 2 * self.screen.size

    def save(self, out: np.ndarray) -> None:
        """Write ALE's state and the two frame buffers into these bytes."""
        state, buffers = self._clone(), out[_STATE_BYTES:].reshape(2, *self.screen.shape)
        out[:_STATE_BYTES] = np.frombuffer(state.data.ljust(_STATE_BYTES, b"\0"), np.uint8)
        buffers[0], blank = self.screen, self._blank_like(state)
        for _ in range(1 + state.is_mid_frame):  # A new frame brings up the other buffer.
            self._run(_END_FRAME, blank)
        self._read(buffers[1])
        if state.is_mid_frame:
            self._put(state, buffers)
        else:
            self._run(_END_FRAME, blank)
            self._load(state)

    def restore(self, saved: np.ndarray) -> None:
        """Undo `save`. ALE checks nothing, so the bytes must be whole."""
        self._put(_State(saved[:_STATE_BYTES].data), saved[_STATE_BYTES:])

    def _clone(self) -> _State:
        return _State(self.ale.cloneState().serialize())

    def _put(self, state: _State, buffers: np.ndarray) -> None:
        like = self._blank_like(state)
        self._run(_END_FRAME, like)  # This console may be in the middle of one.
        like.cpu[_A_X_Y], like.tia[_POSITIONS] = state.tia[_SIZES], state.tia[_POSITIONS]
        shown, hidden = _MARKERS
        for marker in (shown, hidden) if state.is_mid_frame else (hidden, shown):
            self._run(_FILL, like, marker)
        if state.is_mid_frame:  # Begin a frame, and then draw as far as that one had come.
            self._run(_STALL, like, shown)
            start, end = state.tia[[_DISPLAY_START, _DRAWN_TO]]
            like.tia[[_DISPLAY_START, _DRAWN_TO, _DISPLAY_STOP]] = start, start, end
            like.tia[_LEFT_IN_LINE], like.cycles[0] = 228, end // 3
            self._run(_STALL, like, shown)
        self._load(state)
        self._old_pixels = buffers.reshape(2, *self.screen.shape).copy()
        self.screen[:] = self._old_pixels[0]

    def _blank_like(self, state: _State) -> _State:
        blank = _State(self._blank)
        blank.ram[:] = state.ram  # ALE's scoring remembers some of the last frame's.
        return blank

    def _run(self, program: bytes, state: _State, colour: int = 0) -> None:
        """Play one frame of a program, from a state that `_blanked` made."""
        state.ram[: len(program)], state.cpu[_PC] = list(program), 0x80
        # A PAL console takes a colour's lowest bit from the last frame's count of lines.
        state.tia[_BACKGROUND], state.tia[_LAST_LINES] = colour * 0x01010101, colour & 1
        self._load(state)
        self.ale.act(NOOP)

    def _load(self, state: _State) -> None:
        self.ale.restoreState(_ale_py().ALEState(bytes(state.data)))

    def palette(self, grayscale: bool) -> np.ndarray:
        """ALE's grey, `[256, 1]`, or its RGB, `[256, 3]`, for each index. It ends the game."""
        read = self.ale.getScreenGrayscale if grayscale else self.ale.getScreenRGB
        colours, blank = [], _State(self._blank)
        self._run(_END_FRAME, blank)
        for index in range(256):
            self._run(_FILL, blank, index)
            colours.append(read()[0, 0].copy())
        return np.reshape(colours, (256, -1))


def _blanked(state: _State) -> bytes:
    """The state with its clocks at zero and nothing to draw. It has no generator, to load fast."""
    blank = _State(state.data)
    blank.tia[blank.tia == _TRUE] = _FALSE
    blank.cycles[0] = blank.cpu[_A_X_Y] = blank.tia[: _BACKGROUND + 1] = 0
    start = blank.data.index(b"System") + len(b"System") + 4
    end = start + 4 + int.from_bytes(blank.data[start : start + 4], "little")
    inner = blank.data[28:start] + bytes(4) + blank.data[end:-8]  # Between ALE's own numbers.
    return _ale_py().ALEState(_ale_py().ALEState(bytes(blank.data)), bytes(inner)).serialize()


class _MiniatureGolf(Console):
    """ALE saves this game's five counts of strokes as bools, so they are counted here as well."""

    _PLACE = slice(-32, -12)  # In the saved state.
    _counts = (0,) * 5

    def act(self, action: int, paddle_strength: float) -> int:
        score = super().act(action, paddle_strength)
        self._count()
        return score

    def reset(self, afresh: bool = False) -> None:
        super().reset(afresh)
        self._counts = (0,) * 5
        self._count()

    def _count(self) -> None:
        hole, par, carried, strokes, strokes_before = self._counts
        digits = self.ale.getRAM()[[0x07, 0x08, 0x2F]].tolist()
        left, right, new_hole = (10 * (byte >> 4) + (byte & 15) for byte in digits)
        if new_hole != hole:
            hole, carried, strokes_before = new_hole, 0, strokes
        if right:
            par = right
        else:
            carried, strokes = carried + strokes * (left < strokes), left
        self._counts = hole, par, carried, strokes, strokes_before

    def _clone(self) -> _State:
        state = super()._clone()
        state.data[self._PLACE] = np.array(self._counts, "<i4").tobytes()
        return state

    def _put(self, state: _State, buffers: np.ndarray) -> None:
        super()._put(state, buffers)
        data = state.data[: 36 + int.from_bytes(state.data[24:28], "little")]  # With no padding.
        self._counts = tuple(np.frombuffer(data[self._PLACE], "<i4").tolist())


def load(rom: str, mode: int | None = None, difficulty: int | None = None) -> Console:
    """A console with this game in it."""
    return (_MiniatureGolf if rom == "miniature_golf" else Console)(rom, mode, difficulty)


@functools.cache
def _ale_py() -> Any:
    """`rom_name` has named the extra, if it is missing. Workers load this module without that."""
    import ale_py.roms

    return ale_py
