// The files that go with the next message.

const PREVIEWS = { image: "img", video: "video", audio: "audio" };
const ENDINGS = {
  image: /\.(avif|hei[cf]|tiff?)$/i,
  video: /\.(mkv|ts|m2ts|flv)$/i,
  audio: /\.(opus|flac|m4a)$/i,
  file: /\.(pdf|txt|md|csv|json|xml)$/i,
};
const attachments = new Map(); // each to its item in the list

// Browsers know no type, or a wrong one, for some formats that the router reads.
function kindOf(file) {
  const type = file.type.split("/")[0];
  const byEnding = Object.keys(ENDINGS).find((kind) => ENDINGS[kind].test(file.name));
  return byEnding ?? (Object.hasOwn(PREVIEWS, type) ? type : type === "text" ? "file" : null);
}

function previewOf({ file, kind, url }) {
  const preview = PREVIEWS[kind] ? [Object.assign(element(PREVIEWS[kind], ""), { src: url, controls: true, alt: "" })] : [];
  return element("li", "quiet", ...preview, file.name);
}

function contentPart({ file, kind }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const [type, fields] = kind === "file" ? ["file", () => ({ filename: file.name, file_data: reader.result })] : [`${kind}_url`, () => ({ url: reader.result })];
    reader.onload = () => resolve({ type, [type]: fields() });
    reader.onerror = () => reject(new Error(`${file.name}: ${reader.error.message}`));
    reader.readAsDataURL(file);
  });
}

// The router names a file by its place in the request. `files` has each message's attachments.
function withFileNames(message, files) {
  return message.replace(/messages\[(\d+)\]\.content\[(\d+)\][\w.]*/, (place, turn, part) => files[turn]?.[part]?.file.name ?? place);
}

function listAttachment(attachment) {
  const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: `Remove ${attachment.file.name}` });
  remove.onclick = () => {
    discardAttachment(attachment);
    byId("prompt").focus();
  };
  attachments.set(attachment, previewOf(attachment));
  attachments.get(attachment).append(remove);
  byId("attachments").append(attachments.get(attachment));
}

function discardAttachment(attachment) {
  attachments.get(attachment).remove();
  attachments.delete(attachment);
  URL.revokeObjectURL(attachment.url);
}

function takeAttachments() {
  const taken = [...attachments.keys()];
  attachments.clear();
  byId("attachments").replaceChildren();
  return taken;
}

// Only the router knows whether it can read a file. It keeps what it has read, so the question starts sooner too.
async function checkAttachment(attachment) {
  const model = chosenModel();
  if (!model || model.transcribes || !["image", "file"].includes(attachment.kind)) return;
  try {
    await postJson("tokenize", { model: model.name, messages: [{ role: "user", content: [await contentPart(attachment)] }] });
  } catch (error) {
    if (error.status !== 400 || !attachments.has(attachment)) return;
    discardAttachment(attachment);
    const named = withFileNames(error.message, [[attachment]]);
    showError(named === error.message ? `${attachment.file.name}: ${named}` : named);
  }
}

function attach(file) {
  const kind = kindOf(file);
  if (!kind) return showError(`${file.name} is no image, video, sound, PDF or text.`);
  const attachment = { file, kind, url: URL.createObjectURL(file) };
  listAttachment(attachment);
  checkAttachment(attachment);
}

function attachAll(files) {
  if (files.length) showError("");
  [...files].forEach(attach);
}

byId("files").addEventListener("change", ({ target }) => {
  attachAll(target.files);
  target.value = ""; // or the same file could not be chosen again
});
addEventListener("paste", (event) => attachAll(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") attachAll(event.dataTransfer.files);
  });
}
