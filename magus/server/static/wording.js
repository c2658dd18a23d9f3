// The API's messages are for whoever runs the server. These are for the person at the page.

import { capitalised } from "./format.js";

const MADE = { image: "pictures", video: "videos", audio: "sounds" };
const ONE_MADE = { image: "picture", video: "video", audio: "sound", answer: "answer" };

const BY_CODE = {
  invalid_api_key: "This server needs an API key. Reload the page to enter it.",
  not_ready: "The server is still starting. Try again in a moment.",
  shutting_down: "The server is shutting down. Try again later.",
  queue_full: "The server is busy. Try again in a moment.",
  out_of_memory: "The server ran out of memory. Try again, perhaps with fewer files.",
  quota_exceeded: "There is no room for more files. Delete some in the library.",
  file_not_found: "That file is no longer on the server.",
  context_length_exceeded: "This is more than the model can read. Start a new chat, or send less.",
};

// The first that matches counts. The server's log has the causes of its own failures.
const RULES = [
  [/cannot make the (image|video|audio):/, (_, kind) => `This server cannot make ${MADE[kind]}.`],
  [
    /making the (image|video|audio) takes a download/,
    (_, kind) => `This server is not set up to make ${MADE[kind]}.`,
  ],
  [
    /making the (image|video|audio) takes/,
    (_, kind) => `This server is too slow to make ${MADE[kind]}.`,
  ],
  [
    /^the (image|video|audio|answer)\b.* was skipped: /,
    (_, kind) => `The ${ONE_MADE[kind]} could not be made.`,
  ],
  [
    /sound (other than speech )?could not be perceived|hearing\.sound/,
    () => "This server cannot recognise sounds other than speech.",
  ],
  [
    /speech could not be perceived|what is said could not be|hearing\.speech/,
    () => "This server cannot transcribe speech.",
  ],
  [
    /what is seen could not be|long_video\.retrieval/,
    () => "This server cannot search by what is seen.",
  ],
  [/what is written could not be/, () => "This server cannot read text in pictures and videos."],
  [
    /scanned pages were not read|rapidocr|needs onnxruntime/,
    () => "This server cannot read scanned pages.",
  ],
  [
    /disk is full|free some space/,
    () => "The server’s disk is full. Delete some files in the library.",
  ],
  [
    /max_upload_gib \((.*?)\)/,
    (_, gib) => `This server takes files of up to ${gib} GiB. Cut it into parts.`,
  ],
  [
    /files are more than the limit of (\d+)/,
    (_, most) => `A chat can hold ${most} files. Attach fewer, or start a new chat.`,
  ],
  [
    /max_text_chars|max_body_mib|^history: /,
    () => "This is more text than the server takes. Shorten it, or start a new chat.",
  ],
  [
    /serve\.max_(beam|depth) \((\d+)\)/,
    (_, key, most) =>
      `The search ${key === "beam" ? "width" : key} can be at most ${most} here. Change it under Options.`,
  ],
  [
    /unknown --language/,
    () => "That spoken language is not known. Under Options, give one such as de or German.",
  ],
  [
    /--encoding/,
    () => "The subtitles’ encoding is not known. Give it under Options, as in windows-1252.",
  ],
  [/answer was cut off/, () => "The answer was cut off at this server’s limit on length."],
  [
    /ended the search|^the search for a better/,
    () => "The search was cut short, so this is the best that was found by then.",
  ],
  [/^the answer may be wrong/, () => "The model is not sure of this answer."],
];

// What only an operator can act on: a key of the profile, a flag or a command.
const OF_THE_OPERATOR =
  /\b(serve|runtime|reading|long_video|search|model|hearing|remote)\.[a-z_]+| --?[a-z]+\b|`/;

function withoutTheOperators(message) {
  const clauses = message.split("; ").map((clause) => clause.replace(/, or raise .*/, ""));
  if (OF_THE_OPERATOR.test(clauses[0]))
    return "A setting of the server limited this. Its log has the details.";
  return clauses
    .filter((clause) => !OF_THE_OPERATOR.test(clause))
    .map((clause) => `${capitalised(clause)}.`)
    .join(" ");
}

// `nameOf` gives a file's name for its id. Names go in last, so that no rule reads one.
export function reworded(message, nameOf = () => "a file") {
  const plain = byRule(message) ?? withoutTheOperators(message);
  return plain.replace(/'?(file-[0-9a-f]{32})'?/gi, (_, id) => `“${nameOf(id.toLowerCase())}”`);
}

export const allReworded = (messages, nameOf) => [
  ...new Set(messages.map((message) => reworded(message, nameOf))),
];

// Why an upload could not be indexed.
export const indexingFailure = (details) => byRule(details ?? "") ?? "It could not be indexed.";

export function explained(error, nameOf) {
  const { status, code, message, requestId } = error;
  if (status === undefined) return message;
  if (status === 0) return "The server cannot be reached. Check the connection, and try again.";
  if (code in BY_CODE) return BY_CODE[code];
  // An upload's refusal stands beside its name.
  if (status < 500 && message)
    return reworded(message.replace(/^file: (cannot read (['"]).*\2: )?/s, ""), nameOf);
  if (status === 413) return "This is too large for the server.";
  const where = requestId ? ` Its log has the cause, under ${requestId}.` : "";
  return byRule(message) ?? `The server could not do that.${where}`;
}

function byRule(message) {
  for (const [pattern, write] of RULES) {
    const match = message.match(pattern);
    if (match) return write(...match);
  }
  return null;
}
