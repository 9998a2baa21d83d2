// The backend of `slotseg review`: images come from the server, which stores every change at once.

const POLL_INTERVAL_MS = 1000;

/** An error whose message is meant for the user. */
class RequestError extends Error {}

/** Sends a GET request, or a POST request if there is a `body`, and returns the JSON response. */
async function requestJson(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, options).catch(() => {
    throw new RequestError(`The server does not respond${body ? ", so this change is not saved" : ""}. Restart slotseg review.`);
  });
  const content = await response.json().catch(() => ({ error: `The server failed with status ${response.status}.` }));
  if (!response.ok) throw new RequestError(content.error);
  return content;
}

/** Dispatches "change" when the results or edits change, and "task" with each task status. */
class ServerBackend extends EventTarget {
  canEditMasks = true;
  canReview = true;
  #version = null;
  #pendingCount = 0;
  #lastRequest = Promise.resolve();

  constructor() {
    super();
    setTimeout(() => this.#pollStatus());
  }

  get hasPendingChanges() {
    return this.#pendingCount > 0;
  }

  async loadCatalog() {
    const catalog = await this.#enqueueRequest("catalog");
    this.#version = catalog.version;
    return catalog;
  }

  loadPreview(index) {
    return requestJson(`images/${index}/preview`);
  }

  loadImage(index) {
    return requestJson(`images/${index}`);
  }

  hasEdits(index, review) {
    return review.catalog.images[index].is_edited;
  }

  async saveChange(change) {
    this.#pendingCount += 1;
    try {
      await this.#enqueueRequest("decisions", change);
    } catch (error) {
      // The next poll restores the stored decisions.
      this.#version = "stale";
      throw error;
    } finally {
      this.#pendingCount -= 1;
    }
  }

  /** Applies `edit` to the image at `index`, if that is still at `revision`. */
  editImage(index, revision, edit) {
    return this.#enqueueRequest(`images/${index}/edits`, { revision, edit });
  }

  async startTask(name) {
    this.#dispatchTask(await this.#enqueueRequest("tasks", { name }));
  }

  /** Sends requests one at a time, so that the server sees changes in the user's order. */
  #enqueueRequest(path, body) {
    const request = this.#lastRequest.then(() => requestJson(path, body));
    this.#lastRequest = request.catch(() => {});
    return request;
  }

  #dispatchTask(task) {
    this.dispatchEvent(new CustomEvent("task", { detail: task }));
  }

  async #pollStatus() {
    const status = await requestJson("status").catch(() => null);
    getElement("disconnected").hidden = status !== null;
    if (status) {
      this.#dispatchTask(status.task);
      if (this.#version !== null && status.version !== this.#version) this.dispatchEvent(new Event("change"));
    }
    setTimeout(() => this.#pollStatus(), POLL_INTERVAL_MS);
  }
}
