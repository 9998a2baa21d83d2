// The viewer's commands and tools. The server applies and stores each edit; see editing/operations.py.

const ZOOM_STEP = 1.5;

class Editor {
  #review;
  #viewer;
  #input;
  #lastCommand = Promise.resolve();

  constructor(review, viewer) {
    this.#review = review;
    this.#viewer = viewer;
    this.#input = new GestureInput(viewer, gesture => this.#enqueueCommand(() => this.#applyGesture(gesture)));
    const buttons = queryAll("[data-key]", viewer.dialog);
    for (const button of buttons) button.addEventListener("click", () => this.#activateButton(button));
    viewer.dialog.addEventListener("keydown", event => {
      event.stopPropagation();
      if (event.key === "Escape" && this.#input.cancelDrag()) return event.preventDefault();
      const shortcut = getShortcut(event);
      const button = buttons.find(candidate => candidate.dataset.key.split(" ").includes(shortcut));
      if (!button?.checkVisibility()) return;
      event.preventDefault();
      this.#activateButton(button);
    });
    getElement("class-input").addEventListener("keydown", event => {
      if (event.key !== "Enter" && event.key !== "Escape") return;
      event.preventDefault();
      if (event.key === "Enter") this.#enqueueCommand(() => this.#setClass());
      viewer.canvas.focus();
    });
  }

  #activateButton(button) {
    const viewer = this.#viewer;
    const input = this.#input;
    const { tool, command } = button.dataset;
    viewer.canvas.focus();
    if (tool) return input.selectTool(tool);
    const immediateCommands = {
      toggleMasks: () => viewer.toggleMasks(),
      zoomIn: () => viewer.viewport.zoomAt(input.cursor, ZOOM_STEP),
      zoomOut: () => viewer.viewport.zoomAt(input.cursor, 1 / ZOOM_STEP),
      fitImage: () => viewer.viewport.fitImage(),
      shrinkBrush: () => input.changeBrushRadius(-1),
      growBrush: () => input.changeBrushRadius(1),
      focusClass: () => getElement("class-input").select(),
    };
    const queuedCommands = {
      close: () => viewer.dialog.close(),
      previousImage: () => viewer.openNeighbor(-1),
      nextImage: () => viewer.openNeighbor(1),
      nextObject: () => this.#selectNextObject(),
      invertSelection: () => viewer.selectObjects(viewer.visibleObjects.map(({ id }) => id).filter(id => !viewer.selectedIds.has(id))),
      merge: () => this.#editSelection({ type: "merge" }, 2),
      remove: () => this.#removeSelection(),
      findSimilar: () => this.#editSelection({ type: "find_similar" }),
      toggleDone: () => this.#sendEdit({ type: "set_done", is_done: !viewer.view.is_done }),
      undo: () => this.#review.backend.canEditMasks ? this.#sendEdit({ type: "undo" }) : this.#review.undoDecision(),
    };
    if (command in immediateCommands) immediateCommands[command]();
    else this.#enqueueCommand(queuedCommands[command]);
  }

  /** Runs `command` after the earlier ones, so that it sees their selection and revision. */
  #enqueueCommand(command) {
    this.#lastCommand = this.#lastCommand.then(command).catch(reportFailure);
  }

  async #applyGesture({ tool, points, isClick, shiftKey }) {
    const viewer = this.#viewer;
    const radius = this.#input.brushRadius;
    const objectIds = viewer.selectedObjects.map(object => object.id);
    if (tool === "select") {
      if (isClick) this.#selectObjectAt(points[0], shiftKey);
    } else if (tool === "add") {
      const corners = (isClick ? [points[0]] : [points[0], points.at(-1)]).map(point => viewer.viewport.clampPoint(point));
      await this.#sendEdit({ type: "add", points: corners, object_ids: objectIds });
    } else if (tool === "split") {
      await this.#sendEdit({ type: "split", points, object_ids: objectIds });
    } else {
      await this.#sendEdit({ type: tool, points, radius, object_ids: objectIds });
    }
  }

  #selectObjectAt(point, isAdditive) {
    const ids = new Set(isAdditive ? this.#viewer.selectedIds : []);
    const object = this.#viewer.findObjectAt(point);
    if (object && !ids.delete(object.id)) ids.add(object.id);
    this.#viewer.selectObjects(ids);
  }

  #selectNextObject() {
    const viewer = this.#viewer;
    const objects = viewer.visibleObjects;
    const object = objects[(objects.findLastIndex(({ id }) => viewer.selectedIds.has(id)) + 1) % objects.length];
    if (!object) return;
    viewer.selectObjects([object.id]);
    const { x, y, width, height } = viewer.canvas.querySelector(".selected").getBBox();
    this.#input.moveCursor([x + width / 2, y + height / 2]);
    viewer.viewport.revealPoint(this.#input.cursor);
  }

  async #removeSelection() {
    if (this.#review.backend.canEditMasks) return this.#editSelection({ type: "delete" });
    for (const object of this.#viewer.selectedObjects) this.#review.toggleRejection(object);
  }

  async #setClass() {
    await this.#editSelection({ type: "set_class", class_name: getElement("class-input").value });
  }

  async #editSelection(edit, minCount = 1) {
    const objectIds = this.#viewer.selectedObjects.map(object => object.id);
    if (objectIds.length >= minCount) await this.#sendEdit({ ...edit, object_ids: objectIds });
    else showMessage(`Select at least ${formatCount(minCount, "object")} first. Shift adds to the selection.`, { isError: true });
  }

  async #sendEdit(edit) {
    const viewer = this.#viewer;
    showMessage("Working…");
    viewer.dialog.setAttribute("aria-busy", true);
    try {
      const result = await this.#review.backend.editImage(viewer.imageIndex, viewer.view.revision, edit);
      viewer.showView(result.view, result.selected_ids);
      await this.#review.reload();
      showMessage(result.message);
    } finally {
      viewer.dialog.removeAttribute("aria-busy");
    }
  }
}
