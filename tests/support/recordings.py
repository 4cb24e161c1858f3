"""Long recordings of speech, pauses and noise, with the truth about them, and how far a transcript is from that."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from support.clips import RATE

SENTENCES = """\
The ferry leaves the harbor early in the morning.
Nobody had told us that the bridge was closed for repairs.
She put the letter on the table and went back to the garden.
Could you open the window, please?
After dinner we walked along the river until it began to rain.
The library has a quiet room on the top floor, where students like to work.
I think we should wait for the others.
His father repaired old watches in a shop behind the market.
The children were building a castle out of sand and stones.
That was a very good question.
If the weather stays dry, the farmers will bring in the wheat next week.
We found the keys under a pile of newspapers.
The doctor said that a long holiday would do him good.
Most of the guests arrived late, because the road was covered in snow.
Where did you leave the blue umbrella?
A large brown dog was sleeping in front of the fire.
They have been talking about the new school for many years.
You can see the mountains from the kitchen on a clear day.
The company wants to open another office in the north of the country.
Please remember to turn off the lights.
My sister plays the piano every evening, although she never had a lesson.
It is much cheaper to travel by bus than to take the train.
The soup needs a little more salt and some fresh pepper.
When the music stopped, everyone looked towards the door.
He promised to write as soon as he had found a place to live.
The museum is free for children and their teachers.
I have never seen so many birds in one tree.
Our neighbors are painting their house yellow this summer.
The meeting was short, and nothing important was decided.
Why is the water so cold?
She learned to drive on a small island with only one road.
There is a message for you at the front desk of the hotel.
The old map shows a village where the lake is now.
We need more time to finish the report, and we also need better pictures.
Thank you all for coming.
A strong wind blew the roof off the barn during the night.
The baker gets up long before the rest of the town.
Some people prefer to read the last page of a book first.
The captain asked the passengers to stay in their seats.
It took us the whole afternoon to carry the boxes up the stairs.
How long have you been living in this city?
The price of vegetables usually goes down at the end of the season.
Her first job was to answer the telephone at a radio station.
The path through the forest is easy to follow, even in the dark.
I would rather stay at home and watch a film.
Scientists have measured the temperature of the ocean for more than a century.
The shop on the corner sells bread, cheese and apples.
Everybody laughed when the cat jumped into the basket.
""".splitlines()


def noise(kind, seconds, seed=0):
    """With a root mean square of 1."""
    count = round(seconds * RATE)
    if kind == "hum":
        time = np.arange(count) / RATE
        sound = sum(np.sin(2 * np.pi * 50 * harmonic * time) / harmonic for harmonic in range(1, 8))
    else:
        spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=count))
        slope = {"white": 0, "pink": 0.5, "brown": 1}[kind]
        sound = np.fft.irfft(spectrum / np.maximum(20, np.fft.rfftfreq(count, 1 / RATE)) ** slope, count)
    return (sound / np.sqrt(np.mean(sound**2))).astype(np.float32)


@dataclass(frozen=True)
class Cue:
    start_s: float
    end_s: float
    text: str


def recording(say, seconds, seed):
    """The sound, and a cue for each sentence. `say` turns a sentence into samples.

    Most pauses last up to 2 s, one in five up to 10 s, and one in twenty up to 45 s. The background changes each
    minute, and lies 15 to 30 dB below the usual voice. One sentence in ten is 12 dB quieter than that voice.
    """
    random = np.random.default_rng(seed)
    sound, truth, at_s, texts = np.zeros(seconds * RATE, np.float32), [], 0, []
    while True:
        texts = texts or random.permutation(SENTENCES).tolist()
        at_s += random.uniform(*random.choice([(0.3, 2), (2, 10), (10, 45)], p=[0.75, 0.2, 0.05]))
        voice = _without_silence(say(text := texts.pop()))
        start = round(at_s * RATE)
        if start + len(voice) > len(sound):
            break
        sound[start : start + len(voice)] = voice / voice.std() * random.choice([0.08, 0.02], p=[0.9, 0.1])
        truth.append(Cue(at_s, at_s := at_s + len(voice) / RATE, text))
    for minute, part in enumerate(np.split(sound, range(60 * RATE, len(sound), 60 * RATE))):
        level = 0.08 * 10 ** (-random.uniform(15, 30) / 20)
        if kind := ["pink", "hum", None, "white", "brown"][minute % 5]:
            part += level * noise(kind, len(part) / RATE, seed + minute)
    return sound.clip(-1, 1), truth


def _without_silence(voice):
    loud = np.flatnonzero(np.abs(voice) > 0.02 * np.abs(voice).max())
    return voice[loud[0] : loud[-1] + 1]


def read_srt(text):
    def seconds(time):
        hours, minutes, rest = time.split(":")
        return 3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))

    blocks = re.findall(r"(?m)^\d+\n(\S+) --> (\S+)\n(.+)\n\n", text)
    return [Cue(seconds(start), seconds(end), words) for start, end, words in blocks]


def words(text):
    return re.findall(r"[\w']+", text.lower())


def wrong_words(text, truth):
    """The fewest words to replace, add or remove."""
    return edit_distance(words(text), words(" ".join(cue.text for cue in truth)))


def edit_distance(found, truth):
    costs = list(range(len(found) + 1))
    for count, word in enumerate(truth, 1):
        before, costs = costs, [count]
        for index, other in enumerate(found):
            costs.append(min(before[index] + (word != other), before[index + 1] + 1, costs[-1] + 1))
    return costs[-1]


def time_errors_s(cues, truth):
    """For each cue, how far its start or its end, whichever is worse, lies from that of the words that it stands for.

    It is infinite for a cue that stands for none. Within a sentence, each letter is taken to last equally long.
    """
    said = [word for cue in truth for word in _timed_words(cue)]
    heard = [(word, index) for index, cue in enumerate(cues) for word in words(cue.text)]
    matcher = SequenceMatcher(None, [word for word, _ in heard], [word.text for word in said], autojunk=False)
    meant = [[] for _ in cues]
    for _, first, last, first_said, last_said in matcher.get_opcodes():
        if last_said > first_said:  # misheard words stand for those that were said in their place
            for place, other in enumerate(np.linspace(first_said, last_said - 1, last - first).round(), first):
                meant[heard[place][1]].append(said[int(other)])
    return [
        max(abs(cue.start_s - own[0].start_s), abs(cue.end_s - own[-1].end_s)) if own else np.inf
        for cue, own in zip(cues, meant, strict=True)
    ]


def _timed_words(cue):
    each = words(cue.text)
    letters = np.cumsum([0, *map(len, each)])
    times_s = cue.start_s + letters / letters[-1] * (cue.end_s - cue.start_s)
    return [Cue(times_s[index], times_s[index + 1], word) for index, word in enumerate(each)]
