// The full-window view of one image, with its masks and the selection.

/** Dispatches "open" when it shows another image. */
class Viewer extends EventTarget {
  dialog = getElement("viewer");
  canvas = getElement("canvas");
  viewport = new Viewport(this.canvas);
  selectedIds = new Set();
  imageIndex = null;
  /** The backend's description of the image: its size, URL, objects and revision. */
  view = null;
  #review;
  #gallery;
  /** The gallery's order when the viewer opened. Edits may change the filtered list. */
  #sequence = [];

  constructor(review, gallery) {
    super();
    this.#review = review;
    this.#gallery = gallery;
    review.addEventListener("change", () => this.#refresh());
    this.dialog.addEventListener("close", () => gallery.focusImage(this.imageIndex));
  }

  /** The objects that pass the confidence threshold and whose class is not dropped. */
  get visibleObjects() {
    return this.view.objects.filter(object => object.path && this.#review.isIncluded(object.class_key, object.percentage));
  }

  get selectedObjects() {
    return this.visibleObjects.filter(object => this.selectedIds.has(object.id));
  }

  async openImage(index, selectedIds = []) {
    const view = await this.#review.backend.loadImage(index);
    if (!this.dialog.open) {
      this.#sequence = this.#gallery.matchingIndices;
      this.dialog.showModal();
    }
    this.imageIndex = index;
    this.showView(view, selectedIds);
    this.viewport.fitImage([view.width, view.height]);
    showMessage("");
    this.canvas.focus();
    this.dispatchEvent(new Event("open"));
  }

  async openNeighbor(step) {
    const index = this.#sequence[this.#sequence.indexOf(this.imageIndex) + step];
    if (index === undefined) showMessage(`This is the ${step > 0 ? "last" : "first"} image.`);
    else await this.openImage(index);
  }

  showView(view, selectedIds) {
    const { url, width, height } = view;
    if (url !== this.view?.url) setAttributes(getElement("pixels"), { href: url, width, height });
    this.view = view;
    const outlines = view.objects.filter(object => object.path).map(object => createOutline(this.imageIndex, object));
    getElement("masks").replaceChildren(...outlines);
    this.selectObjects(selectedIds);
  }

  selectObjects(ids) {
    this.selectedIds = new Set(ids);
    this.#render();
  }

  toggleMasks() {
    const isHidden = getElement("masks").classList.toggle("invisible");
    this.dialog.querySelector("[data-command=toggleMasks]").setAttribute("aria-pressed", isHidden);
  }

  /** Returns the visible object at the image coordinates [x, y], or undefined. */
  findObjectAt([x, y]) {
    const pixelCenter = new DOMPoint(Math.floor(x) + 0.5, Math.floor(y) + 0.5);
    const outline = queryAll(".object:not(.excluded)", this.canvas).find(path => path.isPointInFill(pixelCenter));
    return outline && findObject(outline).object;
  }

  /** Follows changes to the results and to other tabs' edits. */
  async #refresh() {
    if (!this.dialog.open) return;
    const { backend, catalog } = this.#review;
    // A new job may have added images, which shifts the indices.
    const index = catalog.images[this.imageIndex]?.name === this.view.name
      ? this.imageIndex
      : catalog.images.findIndex(image => image.name === this.view.name);
    if (index < 0) return this.dialog.close();
    if (index !== this.imageIndex) [this.imageIndex, this.#sequence] = [index, this.#gallery.matchingIndices];
    this.#render();
    const shownView = this.view;
    if (catalog.images[index].revision === shownView.revision) return;
    const view = await backend.loadImage(index);
    if (this.view === shownView) this.showView(view, this.selectedIds);
  }

  #render() {
    const review = this.#review;
    updateObjects(this.canvas, review, object => review.isIncluded(object.class_key, object.percentage));
    for (const outline of getElement("masks").children) {
      outline.classList.toggle("selected", this.selectedIds.has(Number(outline.dataset.id)));
    }
    const position = this.#sequence.indexOf(this.imageIndex);
    const positionText = position < 0 ? "" : ` · ${position + 1} of ${this.#sequence.length.toLocaleString("en")}`;
    getElement("viewer-title").textContent = `${this.view.name}${positionText} · ${formatCount(this.visibleObjects.length, "object")}`;
    const selected = this.selectedObjects;
    getElement("selection").textContent = selected.length === 1
      ? `#${selected[0].id} ${review.getClassName(selected[0].class_key)} ${formatPercentage(selected[0].percentage)}`
      : `${selected.length} selected`;
    this.dialog.querySelector("[data-command=toggleDone]").setAttribute("aria-pressed", Boolean(this.view.is_done));
    const names = review.catalog.classes.filter(({ key }) => !review.isDropped(key)).map(({ key }) => review.getClassName(key));
    getElement("class-names").replaceChildren(...[...new Set(names)].map(name => new Option(name)));
  }
}
