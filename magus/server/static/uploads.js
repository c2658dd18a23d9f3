// What the server holds. It is asked again while a file is being indexed, and after any failure.

import { call, limiter, sendFile } from "./api.js";
import { fill, make } from "./dom.js";
import { clock, counted, percent, size } from "./format.js";
import { indexingFailure } from "./wording.js";

const [POLL_MS, RETRY_MS, TIMEOUT_MS] = [1000, 2000, 15_000];
const STAGES = { frames: "Watching", speech: "Transcribing", screen: "Reading", pages: "Reading" };

export const uploads = new Map(); // by id
export const changes = new EventTarget();
export const listing = { isKnown: false, error: null };

const inTurn = limiter(2);
let timer = null;
let version = 0; // a list that was asked for before a change is out of date

function fileOf({ id, filename, bytes, status, status_details, expires_at, magus }) {
  const name = filename.replaceAll("%22", '"'); // as browsers write it in a form
  return { id, name, bytes, status, details: status_details, expires_at, ...magus };
}

export const isGone = (id) => listing.isKnown && !uploads.has(id);

export const nameOf = (id) => uploads.get(id)?.name ?? "a file";

export async function refresh() {
  clearTimeout(timer);
  const asked = ++version;
  try {
    const { data } = await (await call("files", { timeoutMs: TIMEOUT_MS })).json();
    if (asked !== version) return;
    uploads.clear();
    for (const about of data) uploads.set(about.id, fileOf(about));
    Object.assign(listing, { isKnown: true, error: null });
  } catch (error) {
    if (asked !== version) return;
    listing.error = error;
  }
  changed();
}

export async function upload(blob, signal, onProgress) {
  const file = fileOf(await inTurn(() => sendFile(blob, signal, onProgress)));
  uploads.set(file.id, file);
  version++;
  changed();
  return file;
}

export async function remove(id) {
  await call(`files/${id}`, { method: "DELETE" }).catch((error) => {
    if (error.status !== 404) throw error;
  });
  uploads.delete(id);
  version++;
  changed();
}

function changed() {
  clearTimeout(timer);
  const isIndexing = [...uploads.values()].some(({ status }) => status === "uploaded");
  if (listing.error ? listing.error.status !== 401 : isIndexing || !listing.isKnown) {
    timer = setTimeout(refresh, listing.error ? RETRY_MS : POLL_MS);
  }
  for (const label of document.querySelectorAll(".state[data-file]")) showState(label);
  changes.dispatchEvent(new Event("change"));
}

// Resolves once the file is no longer being indexed.
export async function indexed(id) {
  while (uploads.get(id)?.status === "uploaded") {
    await new Promise((resolve) => changes.addEventListener("change", resolve, { once: true }));
  }
}

// A line on a file, which keeps itself up to date.
export function stateLabel(id) {
  const label = make("span.state");
  label.dataset.file = id;
  return showState(label);
}

export const progressLine = (text, share) => [
  share === null ? text : `${text} ${percent(share)}`,
  make("progress", { ariaLabel: text, ...(share !== null && { value: share }) }),
];

function showState(label) {
  const file = uploads.get(label.dataset.file);
  label.classList.toggle("failed", file?.status === "error");
  if (!file) return fill(label, listing.isKnown && "No longer on the server");
  const { status, details, progress, duration_s, pages, bytes } = file;
  if (status === "error") return fill(label, indexingFailure(details));
  if (status !== "uploaded") {
    const facts = [
      duration_s && clock(duration_s),
      pages && counted(pages, "page"),
      bytes && size(bytes),
    ];
    return fill(label, facts.filter(Boolean).join(" · "));
  }
  if (listing.error) return fill(label, "Reconnecting…");
  if (!progress) return fill(label, progressLine("Waiting to be indexed", null));
  return fill(label, progressLine(STAGES[progress.stage], progress.done / progress.total));
}
