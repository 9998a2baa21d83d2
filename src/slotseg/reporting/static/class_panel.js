// One card for each class, with controls to name, merge and drop it.

const MAX_CLASS_EXAMPLES = 8;

class ClassPanel {
  #review;
  #cardsByKey = new Map();

  constructor(review) {
    this.#review = review;
    review.addEventListener("change", () => this.#render());
    getElement("viewer").addEventListener("close", () => this.#render());
  }

  #render() {
    const cards = this.#review.catalog.classes.map(entry => {
      if (!this.#cardsByKey.has(entry.key)) this.#cardsByKey.set(entry.key, this.#createCard(entry));
      const card = this.#cardsByKey.get(entry.key);
      this.#updateCard(card, entry);
      this.#loadExamples(card, entry);
      return card;
    });
    updateChildren(getElement("classes"), cards);
  }

  #createCard({ key }) {
    const review = this.#review;
    const card = cloneTemplate("class-template");
    card.querySelector(".class-name").addEventListener("input", ({ target }) => {
      review.setDecision("names", key, target.value.trim() ? target.value : null, { isContinuous: true });
    });
    card.querySelector(".drop").addEventListener("change", ({ target }) => {
      showMessage(`${target.checked ? "Dropped" : "Restored"} ${review.getClassName(key)}.`);
      review.setDecision("dropped", key, target.checked || null);
    });
    card.querySelector(".merge").addEventListener("click", () => this.#toggleMerge(key, card.querySelector("select").value));
    return card;
  }

  #toggleMerge(key, targetKey) {
    const review = this.#review;
    if (review.findRootKey(key) !== key) {
      review.setDecision("merges", key, null);
      showMessage(`Unmerged ${review.getClassName(key)}.`);
    } else if (targetKey) {
      showMessage(`Merged ${review.getClassName(key)} into ${review.getClassName(targetKey)}.`);
      review.setDecision("merges", key, targetKey);
    } else {
      showMessage("Select the class to merge into.", { isError: true });
    }
  }

  #updateCard(card, entry) {
    const review = this.#review;
    const isMerged = review.findRootKey(entry.key) !== entry.key;
    const isDropped = review.isDropped(entry.key);
    card.classList.toggle("dropped", isDropped);
    card.querySelector("b").textContent = entry.name;
    card.querySelector(".count").textContent = this.#describeClass(entry, isMerged);

    const nameInput = setAttributes(card.querySelector(".class-name"), { "aria-label": `Name of ${entry.name}` });
    const name = isMerged ? review.getClassName(entry.key) : review.decisions.names[entry.key] ?? "";
    if (nameInput.value.trim() !== name.trim()) nameInput.value = name;
    const dropInput = setAttributes(card.querySelector(".drop"), { "aria-label": `Drop ${entry.name}` });
    dropInput.checked = isDropped;
    const select = setAttributes(card.querySelector("select"), { "aria-label": `Merge ${entry.name} into` });
    const targets = review.catalog.classes.filter(({ key }) => key !== entry.key && review.findRootKey(key) === key);
    updateOptions(select, [["", "Merge into…"], ...targets.map(({ key }) => [key, review.getClassName(key)])]);
    for (const control of [nameInput, dropInput, select]) control.disabled = isMerged;
    const action = isMerged ? "Unmerge" : "Merge";
    setAttributes(card.querySelector(".merge"), { "aria-label": `${action} ${entry.name}` }).textContent = action;
    this.#updateExamples(card);
  }

  #describeClass(entry, isMerged) {
    const review = this.#review;
    const name = review.getClassName(entry.key);
    const isDropped = review.isDropped(entry.key);
    const state = isDropped ? "dropped" : formatCount(review.countKeptObjects(entry), "object");
    if (isMerged) return `${state}, merged into ${name}`;
    const partners = review.catalog.classes.filter(({ key }) =>
      key !== entry.key && !review.isDropped(key) && review.getClassName(key).toLowerCase() === name.toLowerCase());
    if (isDropped || partners.length === 0) return state;
    return `${state}, merged with ${partners.map(partner => partner.name).join(", ")}`;
  }

  #updateExamples(card) {
    updateObjects(card, this.#review, object => object.percentage >= this.#review.threshold);
  }

  async #loadExamples(card, entry) {
    const { backend, catalog } = this.#review;
    const version = JSON.stringify(entry.example_images.map(index => [index, catalog.images[index].revision]));
    if (card.dataset.version === version || isViewerOpen()) return;
    card.dataset.version = version;
    const previews = await Promise.all(entry.example_images.map(index => backend.loadPreview(index)));
    if (card.dataset.version !== version) return;
    const examples = previews.flatMap((preview, position) => preview.objects
      .filter(object => object.crop && object.class_key === entry.key)
      .map(object => ({ imageIndex: entry.example_images[position], object })));
    examples.sort((first, second) => second.object.typicality - first.object.typicality);
    const crops = examples.slice(0, MAX_CLASS_EXAMPLES).map(({ imageIndex, object }) => createCrop(imageIndex, object));
    card.querySelector(".crops").replaceChildren(...crops);
    this.#updateExamples(card);
  }
}
