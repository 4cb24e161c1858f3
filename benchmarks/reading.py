"""Character errors in reading rendered pages, through a cluster in bfloat16 and then in int8.

The pages hold words in a random order, which a model cannot guess. Case and punctuation do not count.
"""

import argparse
import textwrap

from PIL import Image, ImageDraw
from startup import MODEL

from support.cluster import Cluster
from support.media import data_url, image_part, saved, user
from support.recordings import edit_distance, words
from triptych.bench.inputs import Inputs

_EDGE, _WORDS, _LINE_CHARACTERS, _FONT_SIZE = 512, 40, 44, 20


def page(text):
    picture = Image.new("RGB", (_EDGE, _EDGE), "white")
    lines = textwrap.fill(text, _LINE_CHARACTERS)
    ImageDraw.Draw(picture).multiline_text((20, 30), lines, "black", font_size=_FONT_SIZE, spacing=12)
    return image_part(data_url(saved(picture)), detail="low")


def main(options):
    inputs = Inputs(options.seed)
    texts = [" ".join(dict.fromkeys(inputs.chat(_WORDS).split())) for _ in range(options.pages)]
    for flags in ([], ["--quantization", "int8"]):
        with Cluster(options.model, prints_log=False) as cluster:
            cluster.up("--dtype", "bfloat16", *flags)
            answers = cluster.chat_at_once([user(page(text), options.prompt) for text in texts], 2 * _WORDS)
        read = [" ".join(words(answer["choices"][0]["message"]["content"])) for answer in answers]
        truths = [" ".join(words(text)) for text in texts]
        errors = list(map(edit_distance, read, truths))
        print(f"{flags[-1] if flags else 'bfloat16':9}{sum(errors) / sum(map(len, truths)):.2%}, by page {errors}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt", default="OCR:")
    parser.add_argument("--pages", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    main(parser.parse_args())
