// The menu of models.

import { get } from "./api.js";
import { byId, element } from "./dom.js";

const menu = byId("model");
let cards = [];
let wanted; // the name that was last chosen, which may be known before the list is

// The chosen model's entry in /v1/models, if there is one.
export const chosenModel = () => cards.find((card) => card.id === menu.value);
export const wantedModel = () => wanted;

export function resetModels(name) {
  [cards, wanted] = [[], name];
  menu.replaceChildren();
}

// Embedding and rerank models have no `max_model_len`.
export async function listModels() {
  const listed = (await get("v1/models")).data.filter((card) => card.max_model_len);
  if (!listed.length) throw new Error("The server has no language model that this key may use.");
  cards = listed;
  menu.replaceChildren(...cards.map(({ id }) => element("option", { value: id, selected: id === wanted }, id)));
}

menu.addEventListener("change", () => (wanted = menu.value));
