// The state of a review: the job's catalog, and the user's decisions about its classes and objects.
// A decision is one entry, `decisions[section][key]`, and is stored on its own, so that two tabs
// never overwrite each other's entries. editing/decisions.py resolves classes by the same rules.

function createEmptyDecisions() {
  return { thresholds: {}, names: {}, merges: {}, dropped: {}, rejected: {} };
}

/** Sets one entry of `decisions`. A null `value` deletes it. */
function applyChange(decisions, { section, key, value }) {
  if (value === null) delete decisions[section][key];
  else decisions[section][key] = value;
}

function normalizeName(name) {
  return name.normalize("NFC").trim().replace(/\s+/g, " ");
}

/** Dispatches "change" whenever the catalog or a decision changes. */
class Review extends EventTarget {
  #undoStack = [];
  #classesByKey = new Map();

  constructor(backend) {
    super();
    this.backend = backend;
    backend.addEventListener("change", () => this.reload());
  }

  async reload() {
    const catalog = await this.backend.loadCatalog();
    // A decision that is still being saved is newer than the loaded ones.
    if (!this.backend.hasPendingChanges) this.decisions = catalog.decisions;
    this.catalog = catalog;
    this.#classesByKey = new Map(catalog.classes.map(entry => [entry.key, entry]));
    this.dispatchEvent(new Event("change"));
  }

  get threshold() {
    return Math.max(this.catalog.min_percentage, this.decisions.thresholds.confidence ?? 0);
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  /** Sets and saves one decision. With `isContinuous`, successive values are one undo step. */
  setDecision(section, key, value, { isContinuous = false } = {}) {
    const last = this.#undoStack.at(-1);
    if (!(isContinuous && last?.section === section && last.key === key)) {
      this.#undoStack.push({ section, key, value: this.decisions[section][key] ?? null });
    }
    this.#commitChange({ section, key, value });
  }

  undoDecision() {
    const change = this.#undoStack.pop();
    showMessage(change ? "Undone." : "Nothing to undo.");
    if (change) this.#commitChange(change);
  }

  #commitChange(change) {
    applyChange(this.decisions, change);
    this.dispatchEvent(new Event("change"));
    this.backend.saveChange(change);
  }

  /** Follows the merges from `key` to the class that holds the name and the dropped flag. */
  findRootKey(key) {
    const visitedKeys = [];
    while (!visitedKeys.includes(key)) {
      visitedKeys.push(key);
      const targetKey = this.decisions.merges[key];
      if (!this.#classesByKey.has(targetKey)) return key;
      key = targetKey;
    }
    // Two tabs can merge classes into each other.
    return visitedKeys.slice(visitedKeys.indexOf(key)).sort()[0];
  }

  getClassName(key) {
    const rootKey = this.findRootKey(key);
    return normalizeName(this.decisions.names[rootKey] ?? "") || this.#classesByKey.get(rootKey)?.name || "";
  }

  isDropped(key) {
    return Boolean(this.decisions.dropped[this.findRootKey(key)]);
  }

  /** Whether an object of this class and confidence passes the threshold and is not dropped. */
  isIncluded(classKey, percentage) {
    return percentage >= this.threshold && !this.isDropped(classKey);
  }

  isRejected(object) {
    return object.key in this.decisions.rejected;
  }

  toggleRejection(object) {
    const wasRejected = this.isRejected(object);
    // The counts need the class and confidence even after the object's image leaves the page.
    const value = wasRejected ? null : { class_key: object.class_key, percentage: object.percentage };
    showMessage(`${wasRejected ? "Restored" : "Rejected"} object #${object.id}.`);
    this.setDecision("rejected", object.key, value);
  }

  /** Returns the number of objects of the catalog class `entry` that the review keeps. */
  countKeptObjects(entry) {
    if (this.isDropped(entry.key)) return 0;
    const rejections = Object.values(this.decisions.rejected).filter(
      object => object.class_key === entry.key && object.percentage >= this.threshold);
    return sumValues(entry.histogram.slice(this.threshold)) - rejections.length;
  }
}

function sumValues(values) {
  return values.reduce((total, value) => total + value, 0);
}
