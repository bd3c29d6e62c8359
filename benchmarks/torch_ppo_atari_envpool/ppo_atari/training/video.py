"""Recording a game as an MP4 file, through ffmpeg."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ppo_atari.config.config import FRAMES_PER_STEP
from ppo_atari.envs.atari import AtariPool
from ppo_atari.envs.base import Frames, Pool
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.util import extras
from ppo_atari.util.text import first_line
from ppo_atari.util.writing import write_whole

_CONSOLE_FRAMES_PER_SECOND = 60

Save = Callable[[bytes], None]


def check_encoder(flag: str) -> None:
    """Encode one black frame, so that a broken ffmpeg is refused before the work, and not after."""
    extras.require("video", flag)
    try:
        with _encoding(lambda _: None, lambda: np.zeros((16, 16, 3), np.uint8)) as record:
            record()
    except (OSError, RuntimeError, IndexError) as error:  # The last is for an ffmpeg that is mute.
        cause = first_line(error)
        raise Refused(
            f"{flag} needs an ffmpeg that works ({cause}): install imageio-ffmpeg again, or "
            "correct IMAGEIO_FFMPEG_EXE"
        ) from None


def save_video(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)


@contextmanager
def video_recorder(save: Save | None, pool: Pool) -> Iterator[Callable[[], None]]:
    """Give a function that adds the first env's screen to a video, for `save` at the end."""
    if save is None:
        yield lambda: None
        return
    if not isinstance(pool, AtariPool):
        raise Refused("a video needs envpool's games: wrap your own envs in RecordVideo")
    with _encoding(save, pool.render) as record:
        yield record


@contextmanager
def _encoding(save: Save, render: Callable[[], Frames]) -> Iterator[Callable[[], None]]:
    height, width, _ = render().shape
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "game.mp4")
        encoder = extras.require("video", "a video").write_frames(
            str(draft),
            (width, height),
            fps=_CONSOLE_FRAMES_PER_SECOND / FRAMES_PER_STEP,
            macro_block_size=2,
        )
        with closing(encoder):
            encoder.send(None)
            yield lambda: encoder.send(render())
        if not draft.exists():
            raise RunFailed("ffmpeg could not encode the video: see its message above")
        save(draft.read_bytes())
