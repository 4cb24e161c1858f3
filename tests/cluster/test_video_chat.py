"""Video through `triptych up`, and what happens when its media worker does not come back."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.clips import moving, video, video_part
from support.cluster import eventually
from support.media import picture, user


def workers(cluster):
    children = psutil.Process(cluster.processes[0].pid).children(recursive=True)
    return [
        child for child in children if child.status() != "zombie" and "router.media.workers.worker" in child.cmdline()
    ]


@pytest.mark.parametrize(("frames", "fps"), [(45, 10), (200, 5), (1, 30)])
def test_a_clip_equals_the_reference(cluster, reference, frames, fps):
    messages = user("Describe", video_part(video(moving(frames), fps=fps)), "briefly.")
    reference.check(cluster.chat(messages), messages, 16)


def test_repeated_frames_are_encoded_once(cluster, reference):
    first, second = moving(2, seed=70)
    messages = user(video_part(video([first] * 5 + [second] * 5, "matroska", "ffv1", fps=1)))
    before = cluster.count("encode", "pieces_encoded")
    reference.check(answer := cluster.chat(messages), messages, 16)
    cluster.settle()
    assert cluster.count("encode", "pieces_encoded") - before == 2 < answer["usage"]["prompt_tokens"] / 100


def test_images_and_clips_mix_and_each_counts(cluster):
    def answer(image_seed, clip_seed):
        reply = {"role": "assistant", "content": "Yes."}
        return tuple(
            cluster.tokens([*user(picture(image_seed)), reply, *user(video_part(video(moving(20, seed=clip_seed))))])
        )

    assert len({answer(1, 1), answer(1, 2), answer(2, 1)}) == 3


def test_limits_name_their_flag(cluster):
    for clip, kwargs, flag in (
        (video(moving(101), fps=1), {}, "--max-duration-s"),
        (video(moving(40), fps=1), {"num_frames": 30}, "--max-video-frames"),
    ):
        error = cluster.post(user("Hi", video_part(clip)), mm_processor_kwargs=kwargs).json()["error"]
        assert flag in error["message"] and (error["param"], error["code"]) == (
            "messages[0].content[1]",
            "invalid_video",
        )


@pytest.mark.parametrize("ending", ["crash", "hang", "disconnect"])
def test_a_decoder_that_does_not_answer_fails_only_its_request(cluster, ending):
    messages = user(video_part(video(moving(10, seed=len(ending) + 80))))
    stopped = workers(cluster)
    for worker in stopped:
        os.kill(worker.pid, signal.SIGSTOP)
    (router,) = {worker.parent() for worker in stopped}
    try:
        if ending == "disconnect":
            with cluster.abandoned(messages):
                eventually(lambda: has_spooled(router) and any(map(has_job, stopped)))
            eventually(lambda: not all(worker.is_running() for worker in stopped), timeout_s=4)
        else:
            with ThreadPoolExecutor(1) as pool:
                response = pool.submit(cluster.post, messages)
                eventually(lambda: has_spooled(router) and any(map(has_job, stopped)))
                assert len(cluster.tokens(user("Text goes on."), 2)) == 2
                if ending == "crash":
                    for worker in stopped:
                        worker.kill()
                message = response.result().json()["error"]["message"]
            assert ("crashed" if ending == "crash" else "no progress for 5 s") in message
    finally:
        for worker in stopped:
            if worker.is_running():
                worker.kill()
                eventually(lambda worker=worker: worker not in workers(cluster))
    assert len(cluster.tokens(messages, 2)) == 2
    assert not has_spooled(router)


def has_spooled(router):
    """Whether the router holds a temporary file with content."""
    for entry in Path(f"/proc/{router.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = str(entry.readlink())
            if target.startswith(tempfile.gettempdir()) and target.endswith("(deleted)") and entry.stat().st_size:
                return True
    return False


def has_job(worker):
    """Whether a file waits in its socket. A request that ends before that leaves the media worker alone."""
    return "scm_fds: 1" in Path(f"/proc/{worker.pid}/fdinfo/0").read_text()
