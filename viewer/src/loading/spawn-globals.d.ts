/** worker.js and all that it imports, as one script. build.js fills it in. */
declare const WORKER_TEXT: string;
