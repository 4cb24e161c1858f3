"""Multimodal families through a whole cluster on vLLM, against colocated vLLM with its own towers and processors."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from architectures.chats import VICUNA
from architectures.checkpoints import save
from common.rpc.address import reserve_port
from support.clips import audio, input_audio_part, moving, tones, video, video_part
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.colocated import Colocated
from support.completions import AWAIT_SUCCESSOR, complete, complete_through_a_kill
from support.internvl_chat import MARK, save_internvl_chat
from support.media import picture, user

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

TOKENS, LONG = 16, 400
STORY = "Tell me all about it, and leave nothing out. " * 20  # so that even a recurrent state has a block to cache


def prompts_about(first, second, *further):
    """The second and third differ only in their media."""
    alike = [user(each, "What is this?") for each in (first, second)]
    return [user(first, STORY), *alike, user(second, STORY), *further, user("There is only text.")]


def lossless(seed):
    """So that vLLM's decoder gives the same pixels."""
    return video_part(video(moving(4, seed=seed), "mov", "png", fps=2))


SEVERAL = user("Compare", picture(1), "with", picture(3, (90, 160)), picture(4, (120, 120)), "and be brief.")
IMAGES = prompts_about(picture(1), picture(2), SEVERAL)
VIDEOS = prompts_about(lossless(1), lossless(2))
# In floats: without soundfile, vLLM does not scale 16-bit samples.
SOUNDS = prompts_about(*(input_audio_part(audio(tones(2.013, seed=seed), codec="pcm_f32le")) for seed in (1, 2)))
FURTHER = {
    **dict.fromkeys(("qwen3_5", "gemma3", "gemma4_large", "internvl", "mistral3", "qwen2_vl"), IMAGES),
    "llava_onevision": [each for each in IMAGES if each is not SEVERAL],
    "llava_next_video": VIDEOS,
    "audioflamingo3": SOUNDS,
}
ATTENDS_BOTH_WAYS = ("gemma3", "gemma4_large")
CROPS = {"size": {"shortest_edge": 224}, "crop_size": {"height": 224, "width": 224}}
GRIDS = {"image_grid_pinpoints": [[224, 448], [448, 224]]}
LARGER = {  # than the recipes' sizes, which vLLM's code cannot take
    "qwen3_5": {"text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128}},
    "llava_next_video": {"vision": {"image_size": 224}, "config": GRIDS, "images": CROPS | GRIDS, "videos": CROPS},
}
CLIP_TOWERS = ("gemma3", "llava_next_video", "llava_onevision")


def save_as_published(name, folder, **changes):
    """vLLM relies on some things that published checkpoints have, and transformers no longer writes."""
    save(name, folder, **LARGER.get(name, {}), **changes)
    if name in CLIP_TOWERS:
        weights = load_file(folder / "model.safetensors")
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    if name == "gemma3":
        add_runs_of_newlines(folder)
    return folder


def add_runs_of_newlines(folder):
    """Gemma 3 has a token for each, so those around an image merge with their neighbours."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, flags = tokenizer["model"]["vocab"], ("single_word", "lstrip", "rstrip", "normalized", "special")
    for count in range(1, 5):
        vocabulary["\n" * count] = id_ = vocabulary.pop(f"w{count}")
        tokenizer["added_tokens"].append({"id": id_, "content": "\n" * count, **dict.fromkeys(flags, False)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def dtype_for(name):
    return "bfloat16" if name == "qwen3_5" else "float32"  # vLLM's CPU kernel for its recurrent layers takes no other


def check_cluster(model, prompts, *flags, dtype="float32"):
    """Cold, warm in a batch, and through a kill. Returns the fallbacks that the prefill node shows."""
    trusts_code = "--trust-remote-code" in flags
    colocated = Colocated(model, prompts, TOKENS, dtype, first_tokens=LONG, trust_remote_code=trusts_code)
    assert colocated.tokens(1) != colocated.tokens(2)
    compute = "--dtype", dtype, "--device", "cpu", "--threads", 1, *flags
    decode = "decode", *compute, "--kv-cache-size", "64MiB"
    prefill = "prefill", *decode[1:], "--chunk-tokens", 100
    with Cluster(model, engine="vllm") as cluster:
        cluster.start_roles([("encode", *compute), prefill, decode], *ALWAYS_HAND_OFF, *AWAIT_SUCCESSOR, *flags)
        for index, messages in enumerate(prompts):
            tokenized = cluster.http.post("/tokenize", json={"messages": messages}).json()
            assert tokenized.get("tokens", tokenized) == colocated.answers[index]["prompt"]
            colocated.check(index, complete(cluster, messages, TOKENS)[0])
        with ThreadPoolExecutor() as pool:
            warm = list(pool.map(lambda messages: complete(cluster, messages, TOKENS), prompts))
        for index, (tokens, _) in enumerate(warm):
            colocated.check(index, tokens)
        assert warm[0][1] > 0 and not cluster.metric("failovers_total")
        colocated.check(0, complete_through_a_kill(cluster, decode, prompts[0], LONG))
        cluster.settle()
        return cluster.node("prefill")["fallbacks"]


@pytest.mark.parametrize("name", ["gemma4", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FURTHER)])
def test_a_family_equals_colocated_vllm(name, tmp_path):
    # transformers' processor adds a BOS token that the template lacks, and vLLM does not.
    changes = {"chat": VICUNA.but(start=VICUNA.bos)} if name == "llava_next_video" else {}
    model = save_as_published(name, tmp_path, **changes)
    fallbacks = check_cluster(model, FURTHER.get(name, IMAGES), dtype=dtype_for(name))
    assert any("attends both ways" in each for each in fallbacks) == (name in ATTENDS_BOTH_WAYS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llava_onevision", "llava_next_video", "qwen2_vl", "qwen3_5", "audioflamingo3"])
def test_with_vllms_own_processor_and_towers(name, tmp_path):
    """vLLM tiles each of LLaVA-OneVision's images, and transformers only a single one."""
    prompts = {"audioflamingo3": SOUNDS, "llava_next_video": VIDEOS}.get(name, [*IMAGES, *VIDEOS[1:3]])
    check_cluster(save_as_published(name, tmp_path), prompts, "--family", "vllm", dtype=dtype_for(name))


def test_a_model_that_transformers_lacks_runs_its_own_code_only_when_asked(tmp_path):
    model = save_internvl_chat(tmp_path)
    with Cluster(model, engine="vllm") as cluster:
        cluster.start("encode", "--port", reserve_port())
        for role, *flags in (["encode"], ["prefill"], ["router", "--node", f"127.0.0.1:{reserve_port()}"]):
            cluster.start(role, "--port", reserve_port(), "--family", "vllm", *flags)
        assert [process.wait(200) for process in cluster.processes] == [1] * 4
        assert "--family vllm if vLLM has it" in cluster.log() and "Traceback" not in cluster.log()
        assert cluster.log().count("runs only with --trust-remote-code") == 3
    assert not (model / MARK).exists()
    check_cluster(model, [*IMAGES, *VIDEOS[1:3]], "--family", "vllm", "--trust-remote-code")
    assert (model / MARK).exists()
