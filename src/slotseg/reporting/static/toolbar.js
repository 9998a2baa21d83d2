// The page's toolbar: the confidence threshold, the object count, undo, saving and server tasks.

class Toolbar {
  #review;
  #isTaskRunning = false;

  constructor(review) {
    this.#review = review;
    const { backend } = review;
    review.addEventListener("change", () => this.#render());
    getElement("confidence").addEventListener("input", ({ target }) => {
      review.setDecision("thresholds", "confidence", target.valueAsNumber, { isContinuous: true });
    });
    getElement("undo").addEventListener("click", () => review.undoDecision());
    getElement("save").addEventListener("click", () => backend.downloadReview(review));
    getElement("export").addEventListener("click", () => backend.startTask("export"));
    getElement("retrain").addEventListener("click", () => backend.startTask("retrain"));
    backend.addEventListener("task", ({ detail }) => this.#renderTask(detail));
  }

  #render() {
    const review = this.#review;
    const { classes, images, min_percentage: minPercentage } = review.catalog;
    Object.assign(getElement("confidence"), { min: minPercentage, value: review.threshold });
    getElement("threshold").textContent = formatPercentage(review.threshold);
    const keptCount = sumValues(classes.map(entry => review.countKeptObjects(entry)));
    const totalCount = sumValues(classes.map(entry => sumValues(entry.histogram)));
    getElement("status").textContent = `Keeps ${keptCount.toLocaleString("en")} of ${formatCount(totalCount, "object")}`;
    getElement("undo").disabled = !review.canUndo;
    const doneCount = images.filter(image => image.is_done).length;
    getElement("retrain").textContent = `Retrain on ${formatCount(doneCount, "done image")}`;
    getElement("retrain").disabled = this.#isTaskRunning || doneCount === 0;
    getElement("export").disabled = this.#isTaskRunning;
  }

  #renderTask(task) {
    const panel = getElement("task");
    panel.hidden = !task;
    if (task) {
      panel.dataset.state = task.state;
      panel.querySelector("output").textContent = task.message;
      const progress = panel.querySelector("progress");
      progress.hidden = task.state !== "running";
      if (task.fraction === null) progress.removeAttribute("value");
      else progress.value = task.fraction;
    }
    const wasRunning = this.#isTaskRunning;
    this.#isTaskRunning = task?.state === "running";
    if (this.#review.catalog && wasRunning !== this.#isTaskRunning) this.#render();
  }
}
