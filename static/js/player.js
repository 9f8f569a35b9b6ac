// Plays any number of videos against one clock that counts steps.

const DRIFT_SECONDS = 0.05;

export class Player extends EventTarget {
  step = 0;
  playing = false;
  #speed = 1;
  #seconds = 0;
  #lastTick = 0;

  /** `frames` are the steps that have a picture. A shorter video rests on its last frame. */
  constructor(videos, { steps, dt, frames }) {
    super();
    Object.assign(this, { videos, steps, dt, frames });
    for (const video of videos) video.addEventListener("loadedmetadata", () => this.#align(true));
  }

  set speed(speed) {
    this.#speed = speed;
    for (const video of this.videos) video.playbackRate = speed;
  }

  seek(step) {
    this.step = Math.min(Math.max(Math.round(step), 0), this.steps);
    this.#seconds = (this.step + 0.5) * this.dt; // mid-step, so that rounding cannot show the frame before
    this.#align(true);
    this.dispatchEvent(new Event("change"));
  }

  play() {
    if (this.playing) return;
    if (this.step >= this.steps) this.seek(0);
    this.playing = true;
    this.#lastTick = performance.now();
    this.#align(false);
    requestAnimationFrame(() => this.#tick());
  }

  pause(step = this.step) {
    this.playing = false;
    this.seek(step);
  }

  toggle() {
    if (this.playing) this.pause();
    else this.play();
  }

  nextFrame() {
    this.pause(this.frames.find((step) => step > this.step) ?? this.steps);
  }

  previousFrame() {
    this.pause(this.frames.findLast((step) => step < this.step) ?? 0);
  }

  #tick() {
    if (!this.playing) return;
    const now = performance.now();
    const moving = this.videos.find((video) => !video.paused && !video.error);
    // The clock follows a playing video, so the plots wait while it buffers.
    this.#seconds = moving ? moving.currentTime : this.#seconds + ((now - this.#lastTick) / 1000) * this.#speed;
    this.#lastTick = now;
    this.step = Math.floor(this.#seconds / this.dt);
    if (this.step >= this.steps) return this.pause(this.steps);
    this.#align(false);
    this.dispatchEvent(new Event("change"));
    requestAnimationFrame(() => this.#tick());
  }

  #align(exactly) {
    for (const video of this.videos.filter((each) => each.readyState)) {
      const end = video.duration - this.dt / 2;
      const target = Math.min(this.#seconds, end);
      const drifted = !video.seeking && Math.abs(video.currentTime - target) > DRIFT_SECONDS;
      if (exactly || drifted) video.currentTime = target;
      if (!this.playing || target >= end) video.pause();
      else if (video.paused && !video.ended) video.play().catch((error) => error.name === "AbortError" || reportError(error));
    }
  }
}
