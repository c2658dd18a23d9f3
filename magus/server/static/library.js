// All uploads, and the search across them.

import { events } from "./api.js";
import { Attachments } from "./attachments.js";
import { confirmDeletion } from "./dialogs.js";
import { $, announce, fill, iconButton, make, notice, singleClick } from "./dom.js";
import { evidenceCard } from "./evidence.js";
import { counted } from "./format.js";
import { thumbnail } from "./thumbnails.js";
import { changes, listing, nameOf, progressLine, remove, stateLabel, uploads } from "./uploads.js";
import { closeViewer, view, viewedId } from "./viewer.js";
import { allReworded, explained } from "./wording.js";

const NUM_HITS = 30;
const SOURCES = { seen: "Seen", said: "Said", written: "Written", document: "Document" };
const EMPTY =
  "Nothing here yet. Drop files or a folder on this page, and you can search them all at once.";

const arriving = new Attachments($("arriving"), () => {}, false);
const cards = new Map(); // by a file's id
let searching = null; // its AbortController, for as long as its results are shown
let onAsk = null;

export const addFile = (blob) => arriving.add(blob);

async function confirmAndRemove({ id, name }) {
  if (
    !(await confirmDeletion(name, "It is erased from the server, with its index and transcript."))
  )
    return;
  try {
    const neighbour = cards.get(id)?.nextSibling ?? cards.get(id)?.previousSibling;
    await remove(id);
    if (viewedId() === id) closeViewer();
    (neighbour?.firstChild ?? $("upload")).focus();
    announce(`${name} is deleted`);
  } catch (error) {
    fill($("find-notices"), notice(explained(error), "error"));
  }
}

function cardOf(file) {
  const { id, name, expires_at } = file;
  const day = new Date(1000 * expires_at).toLocaleDateString(undefined, {
    day: "numeric",
    month: "short",
  });
  const lines = [
    make("b", { title: name, dir: "auto" }, name),
    stateLabel(id),
    make("span.state", {}, `Kept until ${day}`),
  ];
  const about = make("span.about", {}, lines);
  const footer = make(
    "footer",
    {},
    make(
      "button.outlined",
      { ariaLabel: `Ask about ${name}`, onclick: singleClick(() => onAsk(file)) },
      "Ask",
    ),
    make(
      "span.to-chat",
      {},
      iconButton("attach", `Attach ${name} to the open chat`, () => onAsk(file, true)),
    ),
    iconButton("delete", `Delete ${name}`, () => confirmAndRemove(file)),
  );
  return make(
    "li",
    {},
    make("button.open", { onclick: () => view(file) }, thumbnail(file, { size_px: 480 }), about),
    footer,
  );
}

// Cards stay in place, so that a poll takes no one's focus.
function drawFiles() {
  for (const [id, card] of cards) if (!uploads.has(id)) (cards.delete(id), card.remove());
  let older = null; // ids sort by age, and the newest comes first
  for (const id of [...uploads.keys()].sort()) {
    if (!cards.has(id)) cards.set(id, $("files").insertBefore(cardOf(uploads.get(id)), older));
    older = cards.get(id);
  }
  if (!searching)
    fill(
      $("find-status"),
      listing.isKnown &&
        (cards.size
          ? `${counted(cards.size, "file")} to search by what is seen, said or written`
          : EMPTY),
    );
}

function drawHits({ data, warnings }) {
  const hits = data
    .filter(({ file, is_match }) => is_match && uploads.has(file))
    .map((hit) => ({ ...hit, why: hit.text }));
  const cardFor = (hit) => {
    const [file, evidence] = [
      uploads.get(hit.file),
      hits.filter((other) => other.file === hit.file),
    ];
    const labels = make(`span.badge.${hit.source}`, {}, SOURCES[hit.source]);
    const card = evidenceCard(file, hit, () => view(file, { evidence, at: hit }), { labels });
    card.append(
      make(
        "button.outlined",
        { ariaLabel: `Ask about ${file.name}`, onclick: () => onAsk(file) },
        "Ask",
      ),
    );
    return card;
  };
  fill($("hits"), hits.map(cardFor));
  fill(
    $("find-notices"),
    allReworded(warnings, nameOf).map((warning) => notice(warning)),
  );
  fill(
    $("find-status"),
    hits.length ? counted(hits.length, "result") : "Nothing was found. Try other words.",
  );
}

async function find() {
  const query = $("query").value.trim();
  searching?.abort();
  const own = (searching = query ? new AbortController() : null);
  for (const id of ["hits", "find-notices"]) fill($(id));
  $("files").hidden = Boolean(own);
  if (!own) return drawFiles();
  fill($("find-status"), progressLine("Searching", null));
  try {
    for await (const [name, fields] of events("find", { query, top: NUM_HITS }, own.signal)) {
      if (name === "result") drawHits(fields);
      else fill($("find-status"), progressLine("Searching", fields.done / fields.total));
    }
  } catch (error) {
    if (own.signal.aborted) return;
    fill($("find-status"));
    fill($("find-notices"), notice(explained(error, nameOf), "error"));
  }
}

// `ask` takes a file that the person wants to ask about, and whether in the open chat.
export function start(ask) {
  onAsk = ask;
  changes.addEventListener("change", drawFiles);
  $("query").oninput = () => $("query").value || find();
  $("find").onsubmit = (event) => {
    event.preventDefault();
    find();
  };
}
