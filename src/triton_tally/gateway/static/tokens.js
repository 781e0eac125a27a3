// From tokens to what a reader sees. A token is {id, token, bytes, logprob, top_logprobs}, and a special one has no bytes.
// A piece is the shortest run of tokens that spells whole characters: usually one token, but several for 北 or an emoji.

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
const graphemes = new Intl.Segmenter();
const PRINTABLE = /[\p{L}\p{N}\p{P}\p{S}]/u;
// The commonest kind of character, by the first of its bytes in UTF-8.
const WIDE_RANGES = [
  [0xe2, 0xe2, "symbol"],
  [0xe3, 0xe9, "CJK"],
  [0xea, 0xed, "Hangul"],
  [0xf0, 0xf0, "emoji"],
];

export const isSpecial = (token) => token.bytes.length === 0;
export const textOf = (tokens) => decoder.decode(Uint8Array.from(tokens.flatMap((token) => token.bytes)));

// The whole logprob of tokens in a row. The first token of a scored text has none, and then neither has its piece.
export function logprobOf(tokens) {
  return tokens[0].logprob === null ? null : tokens.reduce((sum, token) => sum + token.logprob, 0);
}

export function endsInsideCharacter(tokens) {
  return unfinishedBytes(tokens).length > 0;
}

// Whether two texts meet inside what is drawn as one character, as a letter and its accent do, or the parts of 👩‍🎨.
export function meetInsideGrapheme(before, after) {
  return graphemes.segment(before + after).containing(before.length).index < before.length;
}

// The likeliest ways that the text could have gone in place of a piece, the piece itself included. Each is a run of
// tokens: the piece's own up to some point, and then another. So their probabilities can be compared, and add up.
export function branchesOf(piece, count) {
  const others = piece.flatMap(
    (token, i) =>
      token.top_logprobs
        .filter((other) => other.id !== token.id)
        .map((other) => [...piece.slice(0, i), { ...token, ...other }]), // it keeps this position's alternatives
  );
  const likeliestFirst = (a, b) => logprobOf(b) - logprobOf(a);
  return [piece, ...others.sort(likeliestFirst).slice(0, count - 1)].sort(likeliestFirst);
}

// Tokens as a label, with white space made visible. Half a character is shown as the range of those that it can become.
export function labelOf(tokens) {
  const bytes = tokens.flatMap((token) => token.bytes);
  const unfinished = unfinishedBytes(tokens);
  const text = decoder.decode(Uint8Array.from(bytes.slice(0, bytes.length - unfinished.length)));
  const name = isSpecial(tokens.at(-1)) ? tokens.at(-1).token : "";
  return visible(text) + (unfinished.length ? rangeOf(unfinished) : "") + name;
}

function visible(text) {
  const symbols = { " ": "␣", "\n": "↵", "\t": "⇥" };
  const codeOf = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  return text.replace(/(?!\u200d)[\p{Z}\p{Cc}\p{Cf}]/gu, (character) => symbols[character] ?? `‹${codeOf(character)}›`);
}

// The bytes at the end that begin a character and do not finish it.
function unfinishedBytes(tokens) {
  const last = tokens.flatMap((token) => token.bytes).slice(-3);
  const start = last.findLastIndex((byte) => (byte & 0xc0) !== 0x80);
  return start >= 0 && last.length - start < characterLength(last[start]) ? last.slice(start) : [];
}

function characterLength(firstByte) {
  if (firstByte < 0xc2 || firstByte > 0xf4) return 1;
  return firstByte < 0xe0 ? 2 : firstByte < 0xf0 ? 3 : 4;
}

// With one byte missing there are 64 candidates, and the first and the last show their kind. A wider range gets a name.
function rangeOf([firstByte, ...rest]) {
  const missing = characterLength(firstByte) - 1 - rest.length;
  const [, , kind = "character"] = WIDE_RANGES.find(([low, high]) => low <= firstByte && firstByte <= high) ?? [];
  if (missing > 1) return `[${kind}]`;
  const candidates = Array.from({ length: 64 }, (_, i) => decoder.decode(Uint8Array.of(firstByte, ...rest, 0x80 + i)));
  const printable = candidates.filter((character) => PRINTABLE.test(character) && !character.includes("\ufffd"));
  return printable.length ? `[${printable[0]}–${printable.at(-1)}]` : "[mark]";
}
