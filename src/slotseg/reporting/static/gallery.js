// The filtered, paginated list of images. A card loads its preview when it nears the viewport.

const PAGE_SIZE = 24;

class Gallery {
  /** The catalog indices of the images that pass the filters, in display order. */
  matchingIndices = [];
  #review;
  #pageIndex = 0;
  #cardsByIndex = new Map();
  #observer = new IntersectionObserver(entries => {
    for (const { target } of entries.filter(entry => entry.isIntersecting)) this.#loadPreview(target);
  }, { rootMargin: "600px" });

  constructor(review) {
    this.#review = review;
    review.addEventListener("change", () => this.#render());
    getElement("viewer").addEventListener("close", () => this.#render());
    for (const id of ["class-filter", "state-filter", "order", "search"]) {
      getElement(id).addEventListener("input", () => this.#showPage(0));
    }
    getElement("previous-page").addEventListener("click", () => this.#showPage(this.#pageIndex - 1));
    getElement("next-page").addEventListener("click", () => this.#showPage(this.#pageIndex + 1));
  }

  /** Moves the focus by `step` images, across pages. */
  moveFocus(step) {
    const focusedCard = document.activeElement.closest(".image-card");
    const position = focusedCard
      ? this.matchingIndices.indexOf(Number(focusedCard.dataset.index)) + step
      : this.#pageIndex * PAGE_SIZE;
    this.focusImage(this.matchingIndices[position]);
  }

  focusImage(index) {
    const position = this.matchingIndices.indexOf(index);
    if (position < 0) return;
    this.#pageIndex = Math.floor(position / PAGE_SIZE);
    this.#render();
    const card = this.#cardsByIndex.get(index);
    card.focus({ preventScroll: true });
    card.scrollIntoView({ block: "center" });
  }

  #showPage(pageIndex) {
    this.#pageIndex = pageIndex;
    this.#render();
    getElement("gallery-heading").scrollIntoView();
  }

  #matchesClassFilter(classKey) {
    const filterKey = getElement("class-filter").value;
    return !filterKey || filterKey === this.#review.findRootKey(classKey);
  }

  #findMatchingIndices() {
    const review = this.#review;
    const { images } = review.catalog;
    const query = getElement("search").value.normalize("NFC").trim().toLowerCase();
    const hasClassFilter = Boolean(getElement("class-filter").value);
    const listClassKeys = image => Object.keys(image.max_percentages).filter(
      classKey => review.isIncluded(classKey, image.max_percentages[classKey]));
    const matchesState = {
      all: () => true,
      empty: index => listClassKeys(images[index]).length === 0,
      edited: index => review.backend.hasEdits(index, review),
      done: index => images[index].is_done,
      pending: index => !images[index].is_done,
    }[getElement("state-filter").value];
    const indices = [...images.keys()].filter(index =>
      images[index].name.normalize("NFC").toLowerCase().includes(query) && matchesState(index) &&
      (!hasClassFilter || listClassKeys(images[index]).some(classKey => this.#matchesClassFilter(classKey))));
    if (getElement("order").value === "confidence") {
      indices.sort((first, second) => images[first].confidence - images[second].confidence);
    }
    return indices;
  }

  #render() {
    const review = this.#review;
    const rootKeys = review.catalog.classes.map(({ key }) => key).filter(key => review.findRootKey(key) === key);
    updateOptions(getElement("class-filter"), [["", "All classes"], ...rootKeys.map(key => [key, review.getClassName(key)])]);
    this.matchingIndices = this.#findMatchingIndices();

    const pageCount = Math.max(1, Math.ceil(this.matchingIndices.length / PAGE_SIZE));
    this.#pageIndex = Math.min(this.#pageIndex, pageCount - 1);
    const start = this.#pageIndex * PAGE_SIZE;
    const pageIndices = this.matchingIndices.slice(start, start + PAGE_SIZE);
    this.#cardsByIndex = new Map(pageIndices.map(index => [index, this.#cardsByIndex.get(index) ?? this.#createCard(index)]));
    const cards = [...this.#cardsByIndex.values()];
    updateChildren(getElement("gallery"), cards);
    this.#observer.disconnect();
    for (const card of cards) {
      this.#updateCard(card);
      this.#observer.observe(card);
    }

    const total = formatCount(review.catalog.images.length, "image");
    getElement("match-count").textContent = `${this.matchingIndices.length.toLocaleString("en")} of ${total}`;
    getElement("no-match").hidden = cards.length > 0;
    getElement("pagination").hidden = pageCount === 1;
    getElement("page-number").textContent = `Page ${this.#pageIndex + 1} of ${pageCount}`;
    getElement("previous-page").disabled = this.#pageIndex === 0;
    getElement("next-page").disabled = this.#pageIndex === pageCount - 1;
  }

  #createCard(index) {
    return setAttributes(cloneTemplate("image-template"), { "data-index": index });
  }

  #updateCard(card) {
    const review = this.#review;
    const image = review.catalog.images[card.dataset.index];
    card.dataset.name = image.name;
    card.querySelector(".open").textContent = image.name;
    const state = image.is_done ? " · done" : image.is_edited ? " · edited" : "";
    card.querySelector(".state").textContent = `confidence ${image.confidence.toFixed(2)}${state}`;
    updateObjects(card, review, object =>
      review.isIncluded(object.class_key, object.percentage) && this.#matchesClassFilter(object.class_key));
  }

  async #loadPreview(card) {
    const index = Number(card.dataset.index);
    const { revision } = this.#review.catalog.images[index];
    if (card.dataset.revision === revision || isViewerOpen()) return;
    card.dataset.revision = revision;
    const preview = await this.#review.backend.loadPreview(index);
    if (card.dataset.revision !== revision) return;
    const { width, height, objects } = preview;
    const svg = setAttributes(card.querySelector("svg"), { viewBox: `0 0 ${width} ${height}` });
    svg.replaceChildren(
      createSvgElement("image", { href: preview.url, width, height }),
      ...objects.filter(object => object.path).map(object => createOutline(index, object)));
    const croppedObjects = objects.filter(object => object.crop).sort((first, second) => first.percentage - second.percentage);
    card.querySelector(".crops").replaceChildren(...croppedObjects.map(object => createCrop(index, object)));
    const notes = [];
    if (preview.is_cropped) notes.push("a part of the image");
    if (croppedObjects.length < preview.object_count) {
      notes.push(`crops of ${croppedObjects.length} of ${formatCount(preview.object_count, "object")}`);
    }
    card.querySelector(".notes").textContent = notes.map(note => ` · ${note}`).join("");
    this.#updateCard(card);
  }
}
