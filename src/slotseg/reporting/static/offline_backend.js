// The backend of report.html: images are embedded in the page, and decisions go to localStorage.

/** Dispatches "change" when another tab changes a decision. */
class OfflineBackend extends EventTarget {
  canEditMasks = false;
  hasPendingChanges = false;
  #pageData;
  #storagePrefix;

  constructor(pageData) {
    super();
    this.#pageData = pageData;
    this.canReview = pageData.is_reviewable;
    // The prefix excludes the results themselves, so that a review outlives added images.
    this.#storagePrefix = `slotseg-review ${location.pathname} ${pageData.model_digest} `;
    addEventListener("storage", () => this.dispatchEvent(new Event("change")));
  }

  async loadCatalog() {
    const decisions = createEmptyDecisions();
    try {
      for (const [storageKey, text] of Object.entries(localStorage)) {
        if (!storageKey.startsWith(this.#storagePrefix)) continue;
        const [section, key] = JSON.parse(storageKey.slice(this.#storagePrefix.length));
        applyChange(decisions, { section, key, value: JSON.parse(text) });
      }
    } catch {
      this.#reportStorageError();
    }
    return { ...this.#pageData.catalog, decisions };
  }

  async loadPreview(index) {
    return this.#pageData.previews[index];
  }

  loadImage(index) {
    return this.loadPreview(index);
  }

  hasEdits(index, review) {
    return this.#pageData.previews[index].objects.some(object => review.isRejected(object));
  }

  saveChange({ section, key, value }) {
    const storageKey = this.#storagePrefix + JSON.stringify([section, key]);
    try {
      if (value === null) localStorage.removeItem(storageKey);
      else localStorage.setItem(storageKey, JSON.stringify(value));
    } catch {
      this.#reportStorageError();
    }
  }

  /** Downloads the review in the format that reporting/review_file.py reads. */
  downloadReview(review) {
    const { names, merges, dropped, rejected } = review.decisions;
    const content = {
      slotseg_review: 2,
      directory: decodeURIComponent(new URL(".", location.href).pathname).replace(/^\/(\w:)/, "$1"),
      model: this.#pageData.model_digest,
      confidence: review.threshold / 100,
      names,
      merges,
      dropped: Object.keys(dropped).sort(),
      rejected: Object.keys(rejected).sort(),
    };
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 1)], { type: "application/json" }));
    link.download = "review.json";
    link.click();
    showMessage("Saved review.json to the browser's download directory.");
  }

  #reportStorageError() {
    showMessage("Browser storage is unavailable. Save review.json before you close this page.", { isError: true });
  }
}
