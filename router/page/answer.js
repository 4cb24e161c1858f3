// One answer on the screen, as it streams: its reasoning, its text, what it waits for, and its figures.

const QUIET_MS = 1500;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

// Keeps the end of the conversation and the buttons in view, unless its reader has scrolled away.
function following(change) {
  const turns = byId("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  const [actions, heightBefore] = [byId("actions"), turns.clientHeight];
  const { top, bottom } = actions.getBoundingClientRect();
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
  const wereInView = bottom > 0 && top < innerHeight;
  if (wereInView && turns.clientHeight > heightBefore) actions.scrollIntoView({ block: "nearest" });
}

class Answer {
  #model;
  #text = element("p", "answer");
  #thoughts = element("p", "");
  #reasoning = Object.assign(element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts), { hidden: true, open: true });
  #waiting = element("p", "waiting quiet", "Waiting for the first token…");
  #figures = element("p", "figures quiet");
  #startedMs = performance.now();
  #lastMs = performance.now();
  #timer = setInterval(() => this.#showWait(), POLL_MS);
  item = element("li", "assistant", this.#reasoning, this.#text, this.#waiting, this.#figures);

  constructor(model) {
    this.#model = model;
  }

  get message() {
    const reasoning = this.#thoughts.textContent;
    return { role: "assistant", content: this.#text.textContent, ...(reasoning && { reasoning }) };
  }

  get isEmpty() {
    return !this.#text.textContent && !this.#thoughts.textContent;
  }

  async read(response) {
    const firstMs = performance.now();
    this.note(`First token after ${seconds((firstMs - this.#startedMs) / 1000)}`);
    for await (const event of events(response)) {
      this.#lastMs = performance.now();
      if (event.timeline) showTimeline(event.timeline);
      if (event.error) throw new Error(event.error.message);
      const { delta, finish_reason: ending } = event.choices?.[0] ?? {};
      following(() => this.#append(event.delta ?? delta?.content, delta?.reasoning));
      if (ending === "length") this.note("cut at the token limit");
      if (event.usage?.prompt_tokens) {
        const { prompt_tokens: input, completion_tokens: output, prompt_tokens_details: details } = event.usage;
        this.note(`${input} tokens in (${details.cached_tokens} cached), ${output} out`);
        if (output > 1) this.note(`${((1000 * (output - 1)) / (performance.now() - firstMs)).toFixed(0)} tokens/s`);
      }
    }
    this.note(`request ${response.headers.get("X-Request-Id")}`);
  }

  note(text) {
    following(() => this.#figures.append(this.#figures.hasChildNodes() ? ` · ${text}` : text));
  }

  end() {
    clearInterval(this.#timer);
    this.#waiting.remove();
  }

  #append(text, thought) {
    for (const [target, more] of [[this.#thoughts, thought], [this.#text, text]]) {
      const shown = target.hasChildNodes() ? more : more?.trimStart();
      if (shown) target.append(shown);
    }
    this.#reasoning.hidden = !this.#thoughts.hasChildNodes();
    this.#waiting.replaceChildren();
  }

  #showWait() {
    if (performance.now() - this.#lastMs < QUIET_MS) return;
    const awaited = `Waiting for the ${this.isEmpty ? "first" : "next"} token`;
    const cause = troubleOf(this.#model);
    following(() => (this.#waiting.textContent = cause ? `${awaited}: ${cause}` : `${awaited}…`));
  }
}
