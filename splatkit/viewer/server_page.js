// Runs in viser's page before viser does. guarded_viser.py is the other end.

// The page would take the address of another server, or of a recording, from its URL. And after a
// slow drag it would lower its own resolution, and so that of every sharp picture.
history.replaceState(null, "", `?fixedDpr=${devicePixelRatio}`);

// What the server stores here says which tab this is, so it must outlast a reload and no more.
Object.defineProperty(window, "localStorage", { get: () => sessionStorage });

// The page redraws once a second, and without pause for a while after any message. In a browser
// without a GPU that takes cores from training, so there both slow down unless somebody is using it.
{
  const [request, cancel, repeat] = [requestAnimationFrame, cancelAnimationFrame, setInterval];
  let usedAt = -Infinity;
  for (const type of ["pointermove", "click", "wheel", "keydown"]) {
    addEventListener(type, () => (usedAt = performance.now()), true);
  }
  const isIdle = () =>
    performance.now() > usedAt + 3000 && document.getElementById("webgl-software-rendering");
  window.requestAnimationFrame = (draw) =>
    isIdle() ? -setTimeout(() => draw(performance.now()), 250) : request(draw);
  window.cancelAnimationFrame = (id) => (id < 0 ? clearTimeout(-id) : cancel(id));
  window.setInterval = (tick, period, ...rest) => {
    let count = 0;
    const thinned = () => (++count % 10 && isIdle() ? undefined : tick(...rest));
    return period === 1000 ? repeat(thinned, period) : repeat(tick, period, ...rest);
  };
}

// Says what has become of the server, and connects again when it is back.
//
// Viser's own retries need the focus, and each ends the one of a second before. After many failures
// a browser delays a websocket for longer than that, so none would get through. They are turned
// off, and the server is asked by plain requests, which also notice a link that hangs.
{
  const LOST =
    "The server does not answer, so this picture is old. It was ended, or the connection is " +
    "down. This page will go on by itself if it comes back.";
  const EXPIRED = "This viewer has ended, and another has its port. Open the link that it printed.";
  const [HEARTBEAT_MS, RETRY_MS, PATIENCE_MS] = [5000, 1000, 15000];
  const banner = Object.assign(document.createElement("div"), { id: "news", role: "status" });
  let [worker, timer, isLost, isOver] = [null, 0, false, false];

  document.hasFocus = () => false;
  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (message, ...rest) {
    if (message?.type === "set_server") listenTo(this);
    post.call(this, message, ...rest);
  };

  function listenTo(socketWorker) {
    worker = socketWorker;
    worker.addEventListener("message", ({ data: { type } }) => {
      if (isOver || type === "message_batch") return;
      isLost = type === "closed";
      if (isLost) say(LOST);
      else banner.remove();
      askIn(isLost ? RETRY_MS : HEARTBEAT_MS);
    });
  }

  function askIn(milliseconds) {
    clearTimeout(timer);
    timer = setTimeout(ask, milliseconds);
  }

  async function ask() {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const answer = await fetch(location.pathname, { method: "HEAD", signal }).catch(() => null);
    if (isOver) return;
    if (!answer?.ok) say(answer?.status === 403 ? EXPIRED : LOST);
    else if (isLost) worker.postMessage({ type: "retry" });
    isLost = !answer?.ok;
    askIn(isLost ? RETRY_MS : HEARTBEAT_MS);
  }

  function say(text) {
    // Writing the same again would drop a selection, and make a screen reader repeat it.
    if (banner.textContent !== text) banner.textContent = text;
    if (!banner.isConnected) document.body.append(banner);
  }

  // The server's last words. Hanging up tells it that they have arrived.
  window.farewell = (text) => {
    isOver = true;
    clearTimeout(timer);
    say(text);
    worker.postMessage({ type: "close" });
    worker.dispatchEvent(new MessageEvent("message", { data: { type: "closed" } }));
  };
}
