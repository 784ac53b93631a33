/** @type {string | undefined} */
let address;

/** The worker's script is part of this one, so it starts from a file and without a server too. */
export function spawnWorker() {
  address ??= URL.createObjectURL(new Blob([WORKER_TEXT], { type: "text/javascript" }));
  return new Worker(address);
}
