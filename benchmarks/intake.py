"""Time and peak memory for media of a usual and a tenfold size, each on a fresh cluster. Needs Linux and espeak-ng."""

import functools
import io
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from support import clips, tiny
from support.cluster import Cluster
from support.media import picture, saved, user
from triptych.bench.inputs import sample_photographs

PHOTO = Image.open(sample_photographs()[0]).convert("RGB")


def photo(megapixels):
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    return saved(PHOTO.resize((height * 4 // 3, height)), "JPEG", quality=92)


@functools.cache
def one_minute():
    wide = np.asarray(PHOTO.resize((1280 + 1800, 720)))
    return clips.video((wide[:, step : step + 1280] for step in range(1800)), fps=30, g="60", preset="veryfast")


def film(minutes):
    out = io.BytesIO()
    with av.open(out, "w", "mp4") as target:
        for minute in range(minutes):
            with av.open(io.BytesIO(one_minute())) as source:
                if not minute:
                    stream = target.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = int(60 * minute / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    target.mux(packet)
    return out.getvalue()


def recording(minutes):
    text = " ".join(f"The train at platform {n % 19} leaves in {n} minutes." for n in range(22 * minutes))
    return clips.audio(clips.samples(clips.espeak(text))[: minutes * 60 * 22_050], "mp3", "libmp3lame", 22_050)


def memory_mb(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1000


def measure(cluster, send):
    """Seconds until prefill has work and until the answer, and how far each process grew at its peak."""
    processes = psutil.Process(cluster.processes[0].pid).children(recursive=True)
    before = {process: memory_mb(process, "VmRSS") for process in processes}
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    start_s = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(send)
        while not answer.done() and not cluster.nodes("prefill")[0]["running"]:
            time.sleep(0.03)
        intake_s = time.monotonic() - start_s
        answer.result()
    grown = {" ".join(process.cmdline()): memory_mb(process, "VmHWM") - mb for process, mb in before.items()}
    router, worker = (sum(mb for name, mb in grown.items() if key in name) for key in (" router ", ".worker"))
    nodes = sum(grown.values()) - router - worker
    return f"{intake_s:.2f} s | {time.monotonic() - start_s:.1f} s | {worker:.0f} | {router:.0f} | {nodes:.0f}"


def run(name, kind, data, folder, url):
    (folder / "media").write_bytes(data)
    with Cluster(tiny.WHISPER if kind == "audio" else tiny.SMOLVLM2, prints_log=False) as cluster:
        cluster.up()
        if kind == "audio":
            transcribe = functools.partial(cluster.openai.audio.transcriptions.create, model=cluster.model)
            transcribe(file=clips.espeak("Hello"))
            send = functools.partial(transcribe, file=data)
        else:
            cluster.chat(user(picture(0)), 2, mm_processor_kwargs={"do_image_splitting": False})
            send = functools.partial(cluster.chat, user({"type": f"{kind}_url", f"{kind}_url": url}), 1)
        cluster.settle()
        print(f"| {name} | {len(data) / 1e6:.1f} MB | {measure(cluster, send)} |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
            threading.Thread(target=site.serve_forever, daemon=True).start()
            place = Path(folder), f"http://127.0.0.1:{site.server_port}/media"
            print("| Input | File | Intake | Answer | Media worker, MB | Router, MB | Nodes, MB |\n" + "|---" * 7 + "|")
            for times in (1, 10):
                run(f"JPEG, {5 * times} megapixels", "image", photo(5 * times), *place)
            for times in (1, 10):
                run(f"720p H.264, {times} min", "video", film(times), *place)
            for times in (1, 10):
                run(f"MP3 speech, {6 * times} min", "audio", recording(6 * times), *place)


if __name__ == "__main__":
    main()
