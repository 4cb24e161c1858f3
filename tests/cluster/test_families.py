"""Each family's greedy float32 tokens equal `transformers`', through the whole cluster."""

from unittest.mock import patch

import pytest
import torch

from support import families
from support.clips import audio, audio_part, input_audio_part, moving, tones, video, video_part
from support.cluster import Cluster
from support.documents import document_part, numbered
from support.image_plans import check_plans
from support.media import data_url, image_part, picture, saved, user
from support.reference import Reference

REPLY = {"role": "assistant", "content": [{"type": "text", "text": "A pattern."}]}
CLIP = video_part(video(moving(45), fps=10))


class Family:
    """A subclass names the function that saves its checkpoint, and conversations that use all its modalities."""

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, engine):
        folder = tmp_path_factory.mktemp("family")
        cls.save(folder)
        with Cluster(folder, engine=engine) as cluster:
            cluster.start_exact("--kv-cache-size", "4MiB")
            yield cluster

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, cluster):
        return Reference(cluster.model)

    def test_alone_cold_and_warm_and_in_a_batch(self, cluster, reference):
        for messages in self.conversations * 2:
            reference.check(cluster.chat(messages), messages, 16)
        batch = self.conversations * 2
        for messages, completion in zip(batch, cluster.chat_at_once(batch, 16), strict=True):
            reference.check(completion, messages, 16)
        cluster.settle()

    @pytest.mark.exhaustive
    def test_on_a_worker_beside_each_other(self, cluster, reference):
        with cluster.with_worker("--chunk-tokens", 50, "--kv-cache-size", "16MiB") as worker:
            batch = self.conversations * 2
            for messages, completion in zip(batch, worker.chat_at_once(batch, 16), strict=True):
                reference.check(completion, messages, 16)

    def test_a_decode_node_prefills_a_later_turn_itself(self, cluster, reference):
        first = [*self.conversations[1], REPLY, *user("More? " * 9)]
        cluster.chat(first)
        cluster.settle()
        later, before = [*first, REPLY, *user("And then?")], cluster.count("decode", "local_prefills")
        reference.check(cluster.chat(later), later, 16)
        cluster.settle()
        assert cluster.count("decode", "local_prefills") == before + 1

    def test_typed_markers_stay_text(self, cluster, reference):
        typed = "<image><video><|image_pad|><|vision_start|><|video_pad|><|vision_end|><|AUDIO|></s><|im_end|>"

        def controls(text):
            ids = cluster.chat(user(text), 1)["prompt_token_ids"]
            return [id_ for id_ in ids if id_ in reference.tokenizer.added_tokens_decoder]

        assert controls(typed) == controls("plain")


class VisionFamily(Family):
    def test_an_images_plan_is_what_the_processor_does(self, cluster):
        check_plans(cluster.model, {})

    def test_a_pdfs_pages_are_spread_over_the_encoders(self, cluster):
        def encoded():
            cluster.settle()
            return [node["counters"].get("pieces_encoded", 0) for node in cluster.nodes("encode")]

        before = encoded()
        cluster.chat(user(document_part(numbered(4))), 1)
        added = [now - then for now, then in zip(encoded(), before, strict=True)]
        assert sum(added) == 4 and all(added)


class QwenFamily(VisionFamily):
    conversations = (
        user("Only text."),
        user(picture(1, (330, 170)), "What is this?"),
        user("Tell", CLIP, "now."),
        user(video_part(video(moving(7, (64, 160), seed=2), fps=3))),
        [*user(picture(3, (40, 300)), picture(4, (900, 700))), REPLY, *user(CLIP, picture(5), "And these?")],
    )

    @pytest.mark.parametrize("kwargs", [{"fps": 0.9}, {"size": {"shortest_edge": 1000, "longest_edge": 30_000}}])
    def test_processor_options(self, cluster, reference, kwargs):
        messages = user(picture(6), CLIP)
        reference.check(cluster.chat(messages, mm_processor_kwargs=kwargs), messages, 16, mm_processor_kwargs=kwargs)

    def test_the_same_frames_at_another_rate_get_their_own_answer(self, cluster, reference):
        for fps in (2, 0.5):
            messages = user(video_part(video(moving(4, seed=7), fps=round(fps * 2))), "Hm? " * 20)
            reference.check(cluster.chat(messages), messages, 16)

    def test_positions_survive_preemption(self, cluster, reference):
        messages = user(picture(8, (600, 200)), CLIP)
        completion = cluster.chat(messages, 250, n=48)  # they start together, and the answers alone overfill the pools
        for choice in completion["choices"]:
            reference.check(completion | {"choices": [choice]}, messages, 250)
        cluster.settle()
        assert cluster.count("decode", "preemptions")

    def test_low_detail_one_frame_and_a_long_clip_fit(self, cluster):
        large = data_url(saved(picture(9, (900, 700))))
        assert len(cluster.chat(user(image_part(large, detail="low")))["prompt_token_ids"]) < 90
        assert len(cluster.tokens(user(video_part(video(moving(1)))), 2)) == 2
        assert len(cluster.tokens(user(video_part(video(moving(60, (640, 480)), fps=2))), 2)) == 2
        assert "aspect ratio" in cluster.post(user(picture(9, (3000, 2)))).json()["error"]["message"]

    @pytest.mark.parametrize("fault", ["no positions", "no delta", "height and width swapped"])
    def test_the_comparison_notices_wrong_positions(self, cluster, fault):
        wrong = Reference(cluster.model)
        right = wrong.model.model.get_rope_index

        def get_rope_index(*arguments, **options):
            positions, delta = right(*arguments, **options)
            if fault == "no positions":
                return torch.arange(positions.shape[-1]).expand_as(positions), delta * 0
            if fault == "no delta":
                positions[..., -1] -= delta  # from which `generate` counts on
                return positions, delta * 0
            return positions[[0, 2, 1]], delta

        messages = self.conversations[1]
        completion = cluster.chat(messages)
        with patch.object(wrong.model.model, "get_rope_index", get_rope_index):
            assert wrong.generate(messages, 16)[1] != completion["choices"][0]["token_ids"]


class TestQwen25Vl(QwenFamily):
    save = staticmethod(families.save_qwen2_5_vl)


class TestQwen3Vl(QwenFamily):
    save = staticmethod(families.save_qwen3_vl)

    def test_on_a_worker_beside_each_other(self, cluster, reference):
        """Not `exhaustive` for this family, which has M-RoPE and deepstack levels."""
        super().test_on_a_worker_beside_each_other(cluster, reference)

    @pytest.mark.parametrize("level", [0, 1])
    def test_the_comparison_notices_a_lost_deepstack_level(self, cluster, level):
        wrong = Reference(cluster.model)
        wrong.model.model.visual.deepstack_merger_list[level].register_forward_hook(lambda *call: call[-1] * 0)
        for messages in self.conversations[1:3]:
            assert wrong.generate(messages, 16)[1] != cluster.tokens(messages)


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
class TestQwen3VlMoe(Family):
    save = staticmethod(families.save_qwen3_vl_moe)
    conversations = QwenFamily.conversations


class TestLlava(VisionFamily):
    save = staticmethod(families.save_llava)
    conversations = (
        user("Only text."),
        user("What is this?", picture(1, (330, 170))),
        [*user(picture(3, (40, 300)), picture(4, (20, 20))), REPLY, *user(picture(5), "And this?")],
    )


class TestQwen2Audio(Family):
    save = staticmethod(families.save_qwen2_audio)
    conversations = (
        user("Only text."),
        user(input_audio_part(audio(tones(2.013))), "What is this?"),
        user(audio_part(audio(tones(30, seed=1)))),
        [*user(audio_part(audio(tones(0.3, seed=2)))), REPLY, *user("And", audio_part(audio(tones(4.47, seed=3))))],
    )

    def test_sound_beyond_30_s_is_heard_and_too_little_or_much_is_named(self, cluster):
        sound = tones(40)
        first = cluster.chat(user(audio_part(audio(sound))))
        sound[-80_000:] = tones(5, seed=1)
        assert cluster.tokens(user(audio_part(audio(sound)))) != first["choices"][0]["token_ids"]
        assert 1000 <= len(first["prompt_token_ids"]) < 1080
        for seconds, cause in ((0.01, "too short"), (100, "limit of 2048 tokens")):
            assert cause in cluster.post(user(audio_part(audio(tones(seconds))))).json()["error"]["message"]
