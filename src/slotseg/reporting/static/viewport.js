// Zoom and pan of an <svg> whose user units are image pixels.

const MAX_SCALE = 64;

class Viewport {
  /** Screen pixels for each image pixel. */
  scale = 1;
  center = [0, 0];
  #size = [1, 1];
  #svg;

  constructor(svg) {
    this.#svg = svg;
    new ResizeObserver(() => this.#render()).observe(svg);
    svg.addEventListener("wheel", event => {
      event.preventDefault();
      this.zoomAt(this.getImagePoint(event), Math.exp(-event.deltaY / 400));
    }, { passive: false });
  }

  get #fittedScale() {
    return Math.min(this.#svg.clientWidth / this.#size[0], this.#svg.clientHeight / this.#size[1]);
  }

  /** Shows the whole of an image whose [width, height] is `size`. */
  fitImage(size = this.#size) {
    this.#size = size;
    this.center = size.map(length => length / 2);
    this.scale = this.#fittedScale;
    this.#render();
  }

  /** Multiplies the scale by `factor`, with the image coordinates `point` fixed on the screen. */
  zoomAt(point, factor) {
    const scale = Math.min(Math.max(this.scale * factor, this.#fittedScale / 2), Math.max(MAX_SCALE, this.#fittedScale));
    this.center = point.map((value, axis) => value + (this.center[axis] - value) * this.scale / scale);
    this.scale = scale;
    this.#render();
  }

  /** Pans so that the image coordinates `anchor` appear where `point` is now. */
  panTo(anchor, point) {
    this.center = this.clampPoint(this.center.map((value, axis) => value + anchor[axis] - point[axis]));
    this.#render();
  }

  /** Pans by the least distance that brings `point` into view. */
  revealPoint(point) {
    const margins = [this.#svg.clientWidth, this.#svg.clientHeight].map(length => 0.45 * length / this.scale);
    this.center = this.center.map((value, axis) =>
      Math.min(Math.max(value, point[axis] - margins[axis]), point[axis] + margins[axis]));
    this.#render();
  }

  clampPoint(point) {
    return point.map((value, axis) => Math.min(Math.max(value, 0), this.#size[axis] - 0.01));
  }

  /** Returns the image coordinates [x, y] of a pointer `event`. */
  getImagePoint(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.#svg.getScreenCTM().inverse());
    return [x, y];
  }

  #render() {
    if (!this.#svg.clientWidth) return;
    const [width, height] = [this.#svg.clientWidth / this.scale, this.#svg.clientHeight / this.scale];
    this.#svg.setAttribute("viewBox", `${this.center[0] - width / 2} ${this.center[1] - height / 2} ${width} ${height}`);
    this.#svg.classList.toggle("magnified", this.scale > 2);
    getElement("zoom-level").textContent = `${Math.round(100 * this.scale)}%`;
  }
}
