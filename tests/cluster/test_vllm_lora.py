"""LoRA adapters on vLLM, against colocated vLLM with the same adapters."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from support.cluster import ALWAYS_HAND_OFF, Cluster, eventually
from support.colocated import Colocated
from support.completions import AWAIT_SUCCESSOR, complete, complete_through_a_kill, post, words
from support.media import picture, user

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("lora")]

COMPUTE = "--dtype", "float32", "--device", "cpu", "--threads", 1
FLAGS = *COMPUTE, "--kv-cache-size", "16MiB", "--enable-lora", "--max-loras", 2, "--max-cpu-loras", 2
LANGUAGE_LAYERS = r".*text_model.*_proj"
NAMES = "a", "b", "c", "d"
PROMPTS = user(picture(1), "Tell me all about it. " * 20), words(0, 200)
CASES = [(name, prompt) for name in (*NAMES, None) for prompt in PROMPTS]
TOKENS, LONG = 24, 600


def save_adapter(base, folder, seed=0, layers=LANGUAGE_LAYERS, rank=4, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=layers, init_lora_weights=False, **options)
        get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folders(tiny_vlm, tmp_path_factory):
    return {name: save_adapter(tiny_vlm, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def colocated(tiny_vlm, folders):
    prompts, adapters = [prompt for _, prompt in CASES], [folders.get(name) for name, _ in CASES]
    colocated = Colocated(tiny_vlm, prompts, TOKENS, adapters=adapters, first_tokens=LONG, enable_lora=True)
    assert len({tuple(colocated.tokens(index)[:TOKENS]) for index in range(len(CASES))}) == len(CASES)
    return colocated


@pytest.fixture(scope="module", params=["split", pytest.param("worker-with-two-ranks", marks=pytest.mark.exhaustive)])
def fleet(request, tiny_vlm, folders):
    roles = ("prefill", "decode") if request.param == "split" else ("worker",)
    flags = FLAGS if request.param == "split" else (*FLAGS, "--tensor-parallel-size", 2)
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        nodes = [("encode", *COMPUTE), *((role, *flags) for role in roles)]
        cluster.start_roles(nodes, *ALWAYS_HAND_OFF, *AWAIT_SUCCESSOR, "--lora-modules", f"a={folders['a']}")
        for name in NAMES[1:]:
            assert load(cluster, name, folders[name]).status_code == 200
        cluster.role = roles[-1]
        yield cluster


def load(cluster, name, folder, **fields):
    return cluster.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder), **fields})


def unload(cluster, name):
    return cluster.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def parents(cluster):
    return {card["id"]: card.get("parent") for card in cluster.http.get("/v1/models").json()["data"]}


def processes(cluster):
    nodes = [psutil.Process(node["pid"]) for node in cluster.nodes()]
    return {each.pid for node in nodes for each in (node, *node.children(recursive=True))}


def test_each_adapter_has_its_own_kv_and_all_share_the_embeddings(fleet, colocated):
    for is_warm in (False, True):
        for index, (name, prompt) in enumerate(CASES):
            tokens, cached = complete(fleet, prompt, TOKENS, model=name or fleet.model)
            colocated.check(index, tokens)
            assert (cached > 0) == is_warm
            if index == 0:
                fleet.settle()
                encoded = fleet.count("encode", "pieces_encoded")
    fleet.settle()
    assert fleet.count("encode", "pieces_encoded") == encoded


def test_more_adapters_at_once_than_a_step_takes(fleet, colocated):
    def answer(case):
        return complete(fleet, case[1], TOKENS, model=case[0] or fleet.model)[0]

    with ThreadPoolExecutor(2 * len(CASES)) as pool:
        for index, tokens in enumerate(pool.map(answer, CASES * 2)):
            colocated.check(index % len(CASES), tokens)
    fleet.settle()
    assert not fleet.metric("failovers_total")


def test_a_name_is_loaded_replaced_and_unloaded_with_no_new_process(fleet, colocated, folders, tmp_path):
    folder, before = shutil.copytree(folders["a"], tmp_path / "adapter"), processes(fleet)
    assert load(fleet, "new", folder).status_code == 200
    assert parents(fleet) == {fleet.model: None, **dict.fromkeys([*NAMES, "new"], fleet.model)}
    reply = post(fleet, PROMPTS[0], TOKENS, model="new").json()
    colocated.check(0, reply["choices"][0]["token_ids"])
    assert reply["model"] == "new"
    shutil.copytree(folders["b"], folder, dirs_exist_ok=True)
    assert "load_inplace" in load(fleet, "new", folder).text
    assert load(fleet, "new", folder, load_inplace=True).status_code == 200
    colocated.check(2, complete(fleet, PROMPTS[0], TOKENS, model="new")[0])
    assert [unload(fleet, "new").status_code for _ in range(2)] == [200, 404]
    assert post(fleet, PROMPTS[0], 1, model="new").status_code == 404
    assert processes(fleet) == before


def test_what_cannot_be_served_is_refused_and_harms_nothing(fleet, colocated, folders, tiny_vlm, tmp_path):
    def altered(name, change, source=folders["a"]):
        folder = shutil.copytree(source, tmp_path / name)
        path = folder / "adapter_model.safetensors"
        save_file({key: change(key, value).contiguous() for key, value in load_file(path).items()}, path)
        return folder

    (shutil.copytree(folders["a"], tmp_path / "torn") / "adapter_model.safetensors").write_bytes(b"torn")
    head = save_adapter(tiny_vlm, tmp_path / "head", layers=["lm_head"])
    causes = [
        (tmp_path / "missing", "is not a folder"),
        (tiny_vlm, "has no adapter_config.json"),
        (tmp_path / "torn", "vLLM cannot load it"),
        (save_adapter(tiny_vlm, tmp_path / "rank", rank=32), "--max-lora-rank"),
        (save_adapter(tiny_vlm, tmp_path / "dora", use_dora=True), "DoRA"),
        (save_adapter(tiny_vlm, tmp_path / "tower", layers=["q_proj"]), "no layer of the language model"),
        (altered("inputs", lambda key, value: value[:, :16] if "lora_A" in key else value), "for another model"),
        (altered("outputs", lambda key, value: value[:16] if "lora_B" in key else value), "for another model"),
        (altered("nan", lambda key, value: value / 0 if "lora_B" in key else value), "is not finite"),
        (head, "vLLM cannot load it"),  # on this family, and not because of the table that PEFT saves with it
        (
            altered("tuned", lambda key, value: value / 2 if "base_layer" in key else value, head),
            "not that of the base",
        ),
    ]
    for folder, cause in causes:
        response = load(fleet, "bad", folder)
        assert response.status_code == 400 and cause in response.text, (folder, response.text)
    assert "a model has that name" in load(fleet, fleet.model, folders["a"]).text
    foreign = {"Origin": "http://127.0.0.1:1"}
    assert fleet.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}, headers=foreign).status_code == 403
    assert set(parents(fleet)) == {fleet.model, *NAMES}
    for index, (name, prompt) in enumerate(CASES):
        colocated.check(index, complete(fleet, prompt, TOKENS, model=name or fleet.model)[0])


def test_files_that_have_changed_are_never_served_under_the_old_name(fleet, folders, tiny_vlm, tmp_path):
    assert load(fleet, "changing", save_adapter(tiny_vlm, tmp_path, seed=10)).status_code == 200
    for name in NAMES:  # which take its place on the nodes
        complete(fleet, PROMPTS[1], 2, model=name)
    shutil.copytree(folders["b"], tmp_path, dirs_exist_ok=True)
    assert "are not those that the adapter was loaded from" in post(fleet, PROMPTS[1], 2, model="changing").text
    assert unload(fleet, "changing").status_code == 200
    fleet.settle()


def test_another_router_learns_the_adapters_from_the_nodes(fleet, colocated):
    with Cluster(fleet.model) as other:
        other.start_router([node["address"] for node in fleet.nodes()])
        assert parents(other) == parents(fleet)
        colocated.check(2, complete(other, PROMPTS[0], TOKENS, model="b")[0])


def test_a_routers_flags_replace_what_the_fleet_has_under_their_names(fleet, colocated, folders, tiny_vlm, tmp_path):
    assert load(fleet, "flagged", folders["a"]).status_code == 200
    dora = save_adapter(tiny_vlm, tmp_path, use_dora=True)
    with Cluster(fleet.model) as other:
        flags = f"--lora-modules=dora={dora}", f"--lora-modules=flagged={folders['b']}"
        other.start_router([node["address"] for node in fleet.nodes()], *flags)
        eventually(lambda: "serving the adapter 'flagged'" in other.log())
        colocated.check(2, complete(other, PROMPTS[0], TOKENS, model="flagged")[0])
        assert "could not load the adapter dora" in other.log() and "dora" not in parents(other)
        assert unload(other, "flagged").status_code == 200
        eventually(lambda: set(parents(fleet)) == {fleet.model, *NAMES})


def test_nodes_that_take_no_adapter_are_named(tiny_vlm, folders):
    preload = "--lora-modules", f"a={folders['a']}"
    with Cluster(tiny_vlm) as cluster:
        cluster.start("up", *preload)
        assert cluster.processes[0].wait(60) == 1 and "needs --engine vllm --enable-lora" in cluster.log()
    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles([("worker", *COMPUTE, "--kv-cache-size", "16MiB")], *preload)
        eventually(lambda: "requests for the adapter a will fail" in cluster.log())
        for response in (load(cluster, "b", folders["b"]), post(cluster, PROMPTS[1], 2, model="a")):
            assert response.status_code == 400 and "--enable-lora" in response.text
        assert len(complete(cluster, PROMPTS[1], 2)[0]) == 2


def test_an_answer_goes_on_with_its_adapter_on_a_new_node(fleet, colocated):
    colocated.check(0, complete_through_a_kill(fleet, (fleet.role, *FLAGS), PROMPTS[0], LONG, model="a"))
    fleet.settle()
