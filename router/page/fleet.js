// The live fleet.

const POLL_MS = 500;
const PATIENCE_MS = 5000;
const cluster = { isVisible: false, models: [], trouble: "" };
let preferredModel = "";
let shownFleet = "";
let shownCause = null;

function pool(node) {
  const shares = [node.kv_blocks_used, node.kv_blocks_cached].map((blocks) => (100 * blocks) / node.kv_blocks_total);
  const parts = shares.map((share) => Object.assign(element("i", ""), { style: `width: ${share}%` }));
  return [element("p", "quiet", `KV ${shares[0].toFixed(1)}% in use, ${shares[1].toFixed(1)}% cached`), element("div", "pool", ...parts)];
}

function nodeCard(node) {
  const facts = [node.duty && `duty: ${node.duty}${node.pinned ? " (pinned)" : ""}`, node.engine, node.device, ...node.transports, ...node.models.map((model) => model.name)];
  const { pieces_encoded: encoded = 0, cache_hits: hits = 0 } = node.counters;
  return element(
    "div",
    "node",
    element("p", "spread", element("b", "", node.id), element("span", node.state === "ready" ? "good" : "quiet", node.phase ?? node.state)),
    element("p", "quiet", [node.address, ...facts.filter(Boolean)].join(" · ")),
    element("p", "", `${node.running} running, ${node.waiting} waiting, ${node.rooms} transferring`),
    ...(node.kv_blocks_total ? pool(node) : []),
    ...(node.role === "encode" ? [element("p", "quiet", `${encoded} pieces encoded, ${hits} from the cache`)] : []),
    ...node.fallbacks.map((fallback) => element("p", "bad", `Using ${fallback}`)),
    ...node.workarounds.map((workaround) => element("p", "quiet", `Using ${workaround}`)),
  );
}

function showFleet(fleet) {
  cluster.models = fleet.models.filter((model) => model.current);
  byId("release").textContent = fleet.version;
  byId("models").replaceChildren(
    ...fleet.models.map((model) =>
      element(
        "li",
        "",
        model.name,
        element("span", "quiet", ` @${model.revision.slice(0, 12)} · ${model.state} `),
        element("span", "bad", model.error ?? model.readiness_error ?? ""),
      ),
    ),
    ...fleet.layouts.filter((each) => each.reason).map((each) => element("li", "quiet", `${each.model} runs as ${each.layout}. ${each.reason}`)),
    element("li", "bad", fleet.registry_error ?? ""),
    ...fleet.unreachable.map((node) => element("li", "bad", `${node.address} is unreachable: ${node.reason}`)),
    ...fleet.warnings.map((warning) => element("li", "bad", warning)),
  );
  if (!byId("roles").hasChildNodes()) byId("roles").append(...Object.values(roleCards));
  const hasWorkers = fleet.nodes.some((node) => node.role === "worker");
  for (const role of ROLES) {
    const cards = fleet.nodes.filter((node) => node.role === role).map(nodeCard);
    const isExpected = role === "encode" || (role !== "worker" && !hasWorkers);
    roleCards[role].hidden = !cards.length && !isExpected;
    roleCards[role].replaceChildren(element("h3", "", role), ...(cards.length ? cards : [element("p", "quiet", "No node")]));
  }
  const [select, names] = [byId("model"), cluster.models.map((model) => model.name)];
  if (String(names) !== String(Array.from(select.options, (option) => option.value))) {
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === preferredModel)));
  }
}

function showState(className, text) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { className, textContent: text });
}

function chosenModel() {
  return cluster.isVisible ? cluster.models.find((each) => each.name === byId("model").value) : undefined;
}

function troubleOf(name) {
  return cluster.isVisible ? cluster.models.find((each) => each.name === name)?.readiness_error : cluster.trouble;
}

// `cause` is why the cluster cannot be seen, if it cannot.
function showVisibility(cause) {
  if (byId("error").textContent === byId("unseen").textContent) showError("");
  cluster.isVisible = !cause;
  shownCause = cause;
  byId("unseen").textContent = cause && `This page cannot see the cluster. ${cause}.`;
  if (!cause) return;
  for (const id of ["models", "roles"]) byId(id).replaceChildren();
  shownFleet = "";
}

async function poll() {
  let cause = "";
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const fleet = await (await call("v1/fleet", { signal })).text();
    byId("login").hidden = true;
    if (fleet !== shownFleet) showFleet(JSON.parse(fleet)); // or text could not be selected
    shownFleet = fleet;
    await call("ready", { signal });
    cluster.trouble = "";
    showState("good", "Ready");
  } catch (error) {
    const keyTrouble = sessionStorage.getItem("key") ? "The key is wrong" : "This cluster needs a key";
    cluster.trouble = error.status === 401 ? keyTrouble : error.message;
    cause = error.status === 503 && shownFleet ? "" : cluster.trouble;
    showState("bad", cause || `Not ready: ${cluster.trouble}`);
    if (error.status === 401) {
      showVisibility(cause);
      byId("login").hidden = false;
      byId("key").focus();
      return byId("key").select(); // polling goes on once there is a new one
    }
  }
  if (cause !== shownCause) showVisibility(cause);
  setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
}

const roleCards = Object.fromEntries(ROLES.map((role) => [role, element("div", `card ${role}`)]));
byId("model").addEventListener("change", ({ target }) => (preferredModel = target.value));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("login").hidden = true;
  byId("prompt").focus();
  poll();
});
poll();
