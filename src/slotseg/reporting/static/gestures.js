// Turns pointer and keyboard input on the viewer's canvas into gestures for the active tool.
// A gesture is a list of image coordinates. The keyboard moves a cursor: Enter clicks at it, and
// Space starts and ends a drag.

const MAX_CLICK_DISTANCE = 4;
const CURSOR_STEP = 16;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class GestureInput {
  /** One of "select", "add", "brush", "erase" and "split". */
  tool = "select";
  cursor = [0, 0];
  #viewer;
  #onGesture;
  #drag = null;

  /** `onGesture` is called with {tool, points, isClick, shiftKey} when a gesture ends. */
  constructor(viewer, onGesture) {
    this.#viewer = viewer;
    this.#onGesture = onGesture;
    const { canvas, viewport } = viewer;
    canvas.addEventListener("pointerdown", event => {
      canvas.setPointerCapture(event.pointerId);
      this.cursor = viewport.getImagePoint(event);
      this.#startDrag({ tool: event.button === 0 ? this.tool : "pan", screenStart: [event.clientX, event.clientY] });
    });
    canvas.addEventListener("pointermove", event => this.#movePointer(event));
    canvas.addEventListener("pointerup", event => this.#endDrag(event));
    canvas.addEventListener("pointercancel", () => this.cancelDrag());
    canvas.addEventListener("contextmenu", event => event.preventDefault());
    canvas.addEventListener("keydown", event => this.#handleKey(event));
    getElement("brush-radius").addEventListener("input", () => this.#render());
    viewer.addEventListener("open", () => {
      this.cancelDrag();
      this.moveCursor(viewport.center);
    });
  }

  get brushRadius() {
    return getElement("brush-radius").valueAsNumber;
  }

  selectTool(tool) {
    this.tool = tool;
    this.#viewer.canvas.dataset.tool = tool;
    for (const button of queryAll("[data-tool]", getElement("viewer-tools"))) {
      button.setAttribute("aria-pressed", button.dataset.tool === tool);
    }
    this.cancelDrag();
  }

  changeBrushRadius(step) {
    getElement("brush-radius").value = this.brushRadius + step * Math.ceil(this.brushRadius / 5);
    this.#render();
  }

  /** Discards the gesture in progress, and returns whether there was one. */
  cancelDrag() {
    const wasDragging = this.#drag !== null;
    this.#drag = null;
    this.#render();
    return wasDragging;
  }

  moveCursor(point) {
    this.cursor = point;
    this.#drag?.points.push(point);
    this.#render();
  }

  #startDrag(options) {
    this.#drag = { points: [this.cursor], isClick: true, ...options };
    this.#render();
  }

  #movePointer(event) {
    const { viewport } = this.#viewer;
    const drag = this.#drag;
    const point = viewport.getImagePoint(event);
    if (drag && !drag.screenStart) return;
    if (drag) {
      const distance = Math.hypot(event.clientX - drag.screenStart[0], event.clientY - drag.screenStart[1]);
      drag.isClick &&= distance <= MAX_CLICK_DISTANCE;
    }
    if (drag?.tool !== "select" && drag?.tool !== "pan") this.moveCursor(point);
    else if (!drag.isClick) viewport.panTo(drag.points[0], point);
  }

  #endDrag({ shiftKey }) {
    const drag = this.#drag;
    this.cancelDrag();
    if (drag && drag.tool !== "pan") this.#onGesture({ ...drag, shiftKey });
  }

  #handleKey(event) {
    const { viewport } = this.#viewer;
    const direction = ARROW_DIRECTIONS[event.key];
    if (direction) {
      const step = event.shiftKey ? 1 : Math.max(1, Math.round(CURSOR_STEP / viewport.scale));
      if (this.#drag) this.#drag.isClick = false;
      this.moveCursor(viewport.clampPoint(this.cursor.map((value, axis) => value + step * direction[axis])));
      viewport.revealPoint(this.cursor);
    } else if (event.key === " " && !this.#drag) {
      this.#startDrag({ tool: this.tool });
    } else if (event.key === " " || event.key === "Enter") {
      if (!this.#drag) this.#startDrag({ tool: this.tool });
      this.#endDrag(event);
    } else {
      return;
    }
    event.preventDefault();
  }

  #render() {
    const [x, y] = this.cursor;
    const isPainting = this.tool === "brush" || this.tool === "erase";
    setAttributes(getElement("cursor"), { cx: x, cy: y, r: isPainting ? this.brushRadius : 0 });
    setAttributes(getElement("cursor-center"), { d: `M${x} ${y}h0` });
    let points = ["select", "pan"].includes(this.#drag?.tool) ? [] : this.#drag?.points ?? [];
    if (this.tool === "add" && points.length) {
      const [left, top] = points[0];
      points = [[left, top], [x, top], [x, y], [left, y], [left, top]];
    }
    const strokeWidth = isPainting ? 2 * this.brushRadius : 2 / this.#viewer.viewport.scale;
    setAttributes(getElement("stroke"), { points: points.join(" "), "stroke-width": strokeWidth });
  }
}
