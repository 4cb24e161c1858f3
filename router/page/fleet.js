// The live fleet.

const POLL_MS = 500;
const PATIENCE_MS = 5000;
let models = [];
let shownFleet = "";

function pool(node) {
  const shares = [node.kv_blocks_used, node.kv_blocks_cached].map((blocks) => (100 * blocks) / node.kv_blocks_total);
  const parts = shares.map((share) => Object.assign(element("i", ""), { style: `width: ${share}%` }));
  return [element("p", "quiet", `KV ${shares[0].toFixed(1)}% in use, ${shares[1].toFixed(1)}% cached`), element("div", "pool", ...parts)];
}

function nodeCard(node) {
  const facts = [node.duty && `duty: ${node.duty}`, node.engine, node.device, ...node.transports, ...node.models.map((model) => model.name)];
  const { pieces_encoded: encoded = 0, cache_hits: hits = 0 } = node.counters;
  return element(
    "div",
    "node",
    element("p", "spread", element("b", "", node.id), element("span", node.state === "ready" ? "good" : "quiet", node.state)),
    element("p", "quiet", [node.address, ...facts.filter(Boolean)].join(" · ")),
    element("p", "", `${node.running} running, ${node.waiting} waiting, ${node.rooms} transferring`),
    ...(node.kv_blocks_total ? pool(node) : []),
    ...(node.role === "encode" ? [element("p", "quiet", `${encoded} pieces encoded, ${hits} from the cache`)] : []),
    ...node.fallbacks.map((fallback) => element("p", "bad", `Using ${fallback}`)),
    ...node.workarounds.map((workaround) => element("p", "quiet", `Using ${workaround}`)),
  );
}

function showFleet(fleet) {
  models = fleet.models.filter((model) => model.current);
  byId("models").replaceChildren(
    ...fleet.models.map((model) =>
      element(
        "li",
        "",
        model.name,
        element("span", "quiet", ` @${model.revision.slice(0, 12)} · ${model.state} `),
        element("span", "bad", model.error ?? ""),
      ),
    ),
    element("li", "bad", fleet.registry_error ?? ""),
    ...fleet.warnings.map((warning) => element("li", "bad", warning)),
  );
  const hasWorkers = fleet.nodes.some((node) => node.role === "worker");
  for (const role of ROLES) {
    const cards = fleet.nodes.filter((node) => node.role === role).map(nodeCard);
    const isExpected = role === "encode" || (role !== "worker" && !hasWorkers);
    roleCards[role].hidden = !cards.length && !isExpected;
    roleCards[role].replaceChildren(element("h3", "", role), ...(cards.length ? cards : [element("p", "quiet", "No node")]));
  }
  const [select, names] = [byId("model"), models.map((model) => model.name)];
  if (String(names) !== String(Array.from(select.options, (option) => option.value))) {
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === select.value)));
  }
}

function showState(className, text) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { className, textContent: text });
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const fleet = await (await call("v1/fleet", { signal })).text();
    byId("login").hidden = true;
    if (fleet !== shownFleet) showFleet(JSON.parse(fleet)); // or text could not be selected
    shownFleet = fleet;
    await call("ready", { signal });
    showState("good", "Ready");
  } catch (error) {
    if (error.status !== 503) {
      showFleet({ models: [], nodes: [], warnings: [] });
      shownFleet = "";
    }
    if (error.status === 401) {
      byId("login").hidden = false;
      showState("bad", sessionStorage.getItem("key") ? "The key is wrong" : "This cluster needs a key");
      return; // until there is a new one
    }
    showState("bad", error.status ? `Not ready: ${error.message}` : "The router does not answer");
  }
  setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
}

const roleCards = Object.fromEntries(ROLES.map((role) => [role, element("div", `card ${role}`)]));
byId("roles").append(...Object.values(roleCards));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("login").hidden = true;
  poll();
});
poll();
