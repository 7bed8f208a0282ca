/** The part of the addon through which a worker thread serves the engine. */
export type ServiceBinding = object;
