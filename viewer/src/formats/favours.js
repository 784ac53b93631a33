// What a worker in WebKit must ask the page to do: it can read no Blob if the page was opened from
// disk, and cannot decode an image exactly. loading/client.js is the other end.

export const IS_WORKER = "WorkerGlobalScope" in globalThis;

/** @param {"bytesOf" | "decodePixels"} favour @param {unknown[]} input @returns {Promise<unknown>} */
export function askThePage(favour, ...input) {
  const { port1, port2 } = new MessageChannel();
  postMessage({ favour, input }, { transfer: [port2] });
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }) => {
      port1.close();
      if (data.error) reject(data.error);
      else resolve(data.result);
    };
  });
}
